"""The names of WoVR's files, and the settings that those files do not state."""

from oneiro.core import wan
from oneiro.core.libero import LIBERO, LIBERO_CONTROLLER, with_controller
from oneiro.world_model.video.codecs.config import CodecConfig, WanConfig
from oneiro.world_model.video.config import (
    DynamicsConfig,
    RewardModelConfig,
    SamplerConfig,
    WorldConfig,
)

DIT_FILE, VAE_FILE = wan.WOVR_DIT_FILE, "Wan2.2_VAE.pth"
PLAIN_REWARD_FILE, TASK_REWARD_FILE = "resnet_rm.pth", "taskemb_resnet_rm.pth"
BUNDLE_FILES = (DIT_FILE, VAE_FILE, PLAIN_REWARD_FILE, TASK_REWARD_FILE)
START_FILES_FOLDER = "dataset"
# Stock Wan2.2-TI2V-5B, from which they were trained. It reads text where they read actions.
STOCK_DIT_FILES, STOCK_TEXT_LAYERS = wan.STOCK_DIT_FILES, "text_embedding."

HEAD_SIZE = 128
MAX_STEPS = 256
SAMPLING_STEPS = 5

# LIBERO-Goal's instructions. In alphabetical order, they are the rows of its task classifier.
GOAL_TASKS = (
    "open the middle drawer of the cabinet",
    "open the top drawer and put the bowl inside",
    "push the plate to the front of the stove",
    "put the bowl on the plate",
    "put the bowl on the stove",
    "put the bowl on top of the cabinet",
    "put the cream cheese in the bowl",
    "put the wine bottle on the rack",
    "put the wine bottle on top of the cabinet",
    "turn on the stove",
)

# The stock Wan2.2 VAE's statistics, for each latent channel.
WAN_MEAN = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813,
    0.0891, 0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108,
    -0.2158, 0.2502, -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313,
    -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944,
    0.3573, -0.0548, -0.1681, -0.0667,
)  # fmt: skip
WAN_STD = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894,
    1.0901, 0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146,
    0.8986, 0.5659, 0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709,
    0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537,
    0.5444, 0.4089, 0.7468, 0.7744,
)  # fmt: skip


def dynamics_config(
    width: int, heads: int, blocks: int, ffn: int, time_features: int = 256
) -> DynamicsConfig:
    return DynamicsConfig(
        width, heads, blocks, ffn, time_features,
        prediction="velocity", learned_positions=False, memory_shortcut=False,
    )  # fmt: skip


def world_config(
    dynamics: DynamicsConfig, vae: WanConfig, tasks: tuple[str, ...] = ()
) -> WorldConfig:
    """With `tasks`, its classifier knows those and no others."""
    return WorldConfig(
        with_controller(LIBERO, LIBERO_CONTROLLER),
        MAX_STEPS,
        CodecConfig("wan", wan=vae),
        dynamics,
        SamplerConfig(SAMPLING_STEPS, bf16_timestep=True),
        RewardModelConfig(kind="frames_and_task" if tasks else "frames"),
        instructions=tasks,
        seen_episodes=(),
        clip_actions=False,
    )
