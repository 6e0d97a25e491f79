"""Runs in lerobot's interpreter with Oneiro, and answers one line of JSON for each that it is sent.

It makes small policies as `lerobot-train` saves them, and runs them both in LeRobot's own loop and
through Oneiro.
"""

import contextlib
import io
import json
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torchvision
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies import (
    get_policy_class,
    make_policy_config,
    make_pre_post_processors,
    prepare_observation_for_inference,
)
from lerobot.processor.relative_action_processor import bind_relative_anchor
from lerobot_user import SIDE, scatter, shrink_pi05, write_tokenizer
from smolvla_user import write_backbone

from oneiro import load_policy
from oneiro.backend.noise import SceneNoise
from oneiro.cli.main import main
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.monitor import SILENT
from oneiro.core.vla import VlaOptions
from oneiro.envs.registry import find_env
from oneiro.policies.acting import History, episode_actor
from oneiro.policies.frozen import open_frozen
from oneiro.policies.in_lerobot.policy import seeds_from
from oneiro.serving.policy.served import Progress, Request, open_served

IMAGES, STATE, TASK = "observation.images.", "observation.state", "push the dot"
ROBOT = find_env("tabletop").spec
PLAIN = {"pretrained_backbone_weights": None}
SIZES = {
    "act": PLAIN | {
        "chunk_size": 10, "n_action_steps": 8, "dim_model": 16, "n_heads": 2,
        "dim_feedforward": 16, "n_encoder_layers": 1, "n_vae_encoder_layers": 1,
    },
    "diffusion": PLAIN | {
        "n_obs_steps": 3, "horizon": 12, "n_action_steps": 8, "down_dims": (8, 16),
        "diffusion_step_embed_dim": 8, "spatial_softmax_num_keypoints": 4,
        "num_inference_steps": 2, "use_separate_rgb_encoder_per_camera": False,
    },
    "vqbet": PLAIN | {
        "n_obs_steps": 2, "action_chunk_size": 4, "crop_shape": None, "gpt_n_layer": 1,
        "gpt_n_head": 2, "gpt_input_dim": 8, "gpt_output_dim": 8, "gpt_hidden_dim": 8,
        "vqvae_embedding_dim": 8, "vqvae_enc_hidden_dim": 8, "bet_softmax_temperature": 5.0,
    },
}  # fmt: skip


def small_resnet(weights, **settings):
    """The first stage of a ResNet. It refuses the weights that torchvision would download."""
    assert weights is None, "ImageNet's weights would have been downloaded."
    network = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, **settings)
    network.layer2 = torch.nn.AvgPool2d(2)
    network.layer3, network.layer4 = torch.nn.Identity(), torch.nn.Identity()
    network.fc = torch.nn.Linear(64, 1)
    return network


def create(folder, kind, cameras, settings):
    torch.manual_seed(0)
    picture = PolicyFeature(FeatureType.VISUAL, (3, ROBOT.height, ROBOT.width))
    config = make_policy_config(
        kind,
        input_features={IMAGES + name: picture for name in cameras}
        | {STATE: PolicyFeature(FeatureType.STATE, (4,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (4,))},
        device="cpu",
        **SIZES.get(kind, {}) | settings,
    )
    numbers = {"mean": 0.1, "std": 0.4, "min": -0.9, "max": 0.8, "q01": -0.8, "q99": 0.7}
    shapes = {STATE: (4,), "action": (4,)} | {IMAGES + name: (3, 1, 1) for name in cameras}
    statistics = {
        key: {name: torch.full(shape, value) for name, value in numbers.items()}
        for key, shape in shapes.items()
    }
    network = get_policy_class(kind)(config)
    if kind in SIZES:
        config.pretrained_backbone_weights = "ResNet18_Weights.IMAGENET1K_V1"
    else:
        scatter(network.parameters())
    config.device = "cuda"
    network.save_pretrained(folder)
    config.device = "cpu"
    for pipeline in make_pre_post_processors(config, dataset_stats=statistics):
        pipeline.save_pretrained(folder)


def create_vla(folder, kind):
    """With a step that our own loader does not apply, so that it is left to LeRobot."""
    if kind == "smolvla":
        backbone = write_backbone(Path(f"{folder}-backbone"), "float32")
        sizes = {"vlm_model_name": backbone, "num_vlm_layers": 2, "num_steps": 2}
        sizes |= {"resize_imgs_with_padding": (32, 32), "tokenizer_max_length": 8}
    else:
        write_tokenizer(f"{folder}-tokenizer")
        sizes = {"text_tokenizer_name": f"{folder}-tokenizer", "image_resolution": (SIDE, SIDE)}
        sizes |= {"num_inference_steps": 2, "use_relative_actions": True}
    create(folder, kind, ["front"], sizes | {"chunk_size": 4, "n_action_steps": 3})
    path = Path(folder, "policy_postprocessor.json")
    pipeline = json.loads(path.read_text())
    flip = {"scales": [-2.0], "offsets": [0.5], "inverse": True}
    pipeline["steps"].append({"registry_name": "joint_affine_processor", "config": flip})
    path.write_text(json.dumps(pipeline))


def _lerobots(folder, cameras, frames, states, scene, chunk):
    """[T, D] from the loop of `lerobot-rollout`, seeded at each plan as Oneiro would seed it."""
    config = PreTrainedConfig.from_pretrained(folder)
    config.pretrained_backbone_weights, config.n_action_steps = None, chunk
    network = get_policy_class(config.type).from_pretrained(folder, config=config)
    before, after = make_pre_post_processors(config, folder)
    bind_relative_anchor(network, before)
    noise, actions = SceneNoise([scene]), []
    for step, (views, state) in enumerate(zip(frames, states, strict=True)):
        if step % chunk == 0:
            torch.manual_seed(int(seeds_from(noise, np.zeros(1, int))))
        seen = {IMAGES + name: view for name, view in zip(cameras, views, strict=True)}
        seen = prepare_observation_for_inference(seen | {STATE: state}, torch.device("cpu"), TASK)
        actions.append(after(network.select_action(before(seen)))[0])
    return torch.stack(actions).tolist()


def both_sides(folder, chunk=None):
    """Two episodes of two chunks: ours in one batch, and LeRobot's one at a time."""
    frozen = open_frozen(folder, VlaOptions(chunk=chunk), ROBOT)
    cameras, steps, random = frozen.spec.cameras, 2 * frozen.chunk, np.random.default_rng(0)
    frames = random.integers(0, 256, (2, steps, len(cameras), 64, 64, 3), np.uint8)
    states = random.normal(size=(2, steps, 4)).astype(np.float32)
    scenes, history = [Scene(3, 0), Scene(3, 1)], History(frozen.history)
    policy = frozen.load("cpu")
    act, forgetful, ours, without = (
        episode_actor(policy, scenes, frozen.chunk),
        SceneNoise(scenes),
        [],
        [],
    )
    for step in range(steps):
        seen = history.add(Observation(np.arange(2), frames[:, step], states[:, step], (TASK,) * 2))
        if step % frozen.chunk == 0:
            ours.append(act(seen))
            without.append(policy.act(replace(seen, earlier=()), forgetful))
    episodes = zip(frames, states, scenes, strict=True)
    return {
        "ours": np.concatenate(ours, axis=1).tolist(),
        "without_history": np.concatenate(without, axis=1).tolist(),
        "theirs": [_lerobots(folder, cameras, *episode, frozen.chunk) for episode in episodes],
        "batched": policy._seeded.is_batched,
    }


def ensembled(folder):
    """Two episodes in a batch of which one ends early, and behind a server, one joining late."""
    random, steps, scenes = np.random.default_rng(0), 13, [Scene(3, 0), Scene(3, 1)]
    frames = random.integers(0, 256, (2, steps, 1, 64, 64, 3), np.uint8)
    states = random.normal(size=(2, steps, 4)).astype(np.float32)
    served = open_served(folder, "tabletop", "cpu", VlaOptions(), SILENT)
    act, local, remote = episode_actor(served.policy, scenes, 1), [[], []], [[], []]
    progress = [Progress(SceneNoise([scene]), {}) for scene in scenes]
    for step in range(steps):
        rows = np.arange(2) if step < 5 else np.array([1])
        seen = Observation(rows, frames[rows, step], states[rows, step], (TASK,) * len(rows))
        for row, actions in zip(rows, act(seen), strict=True):
            local[row] += actions.tolist()
        places = [(0, step), (1, step - 8)][: 1 + (step >= 8)]
        requests = [Request(frames[place], states[place], TASK) for place in places]
        served.answer(requests, progress[: len(places)])  # As a call that is cancelled.
        for row, answer in enumerate(served.answer(requests, progress[: len(places)])):
            remote[row] += answer.actions.tolist()
            progress[row] = answer.progress
    try:
        served.answer(requests[:1], [progress[0]._replace(memory=None)])
        refusal = None
    except OneiroError as error:
        refusal = str(error)
    episodes = zip(frames, states, scenes, strict=True)
    theirs = [_lerobots(folder, ["front"], *episode, 1) for episode in episodes]
    assert served.description.remembers
    return {"local": local, "served": remote, "theirs": theirs, "without_session": refusal}


def without_earlier(folder):
    """What `load_policy` says to a caller who passes no history."""
    policy = load_policy(folder, device="cpu")
    seen = {name: np.zeros((64, 64, 3), np.uint8) for name in policy.robot.cameras}
    policy(seen := seen | {"state": np.zeros(4)}, TASK)
    try:
        policy(seen, TASK)
    except OneiroError as error:
        return str(error)


def oneiro(words):
    out, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        code = main([*map(str, words), "--json"])
    return {"refused": errors.getvalue()} if code else json.loads(out.getvalue())


if __name__ == "__main__":
    torchvision.models.resnet18 = small_resnet
    shrink_pi05()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            with contextlib.redirect_stdout(sys.stderr):
                answer = {"result": globals()[name](**arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
