"""The names of LeRobot's files, processor steps and tensors."""

import re

CONFIG_FILE = "config.json"
# Only training reads these. They name folders and accounts, so no export carries them.
TRAINING_RECORDS = ("train_config.json", "wandb")
PROCESSOR_FILE, POSTPROCESSOR_FILE = "policy_preprocessor.json", "policy_postprocessor.json"
PROCESSOR_FILES = (PROCESSOR_FILE, POSTPROCESSOR_FILE)
ADAPTER_FILE, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WRAPPERS = re.compile(r"^((model|module)\.)+|(_(fsdp|checkpoint)_wrapped_module|_orig_mod)\.")

RENAME, RELATIVE, NORMALISE, PROMPT, TOKENIZE = BEFORE = (
    "rename_observations_processor", "relative_actions_processor", "normalizer_processor",
    "pi05_prepare_state_tokenizer_processor_step", "tokenizer_processor",
)  # fmt: skip
RESTORE, ABSOLUTE = AFTER = ("unnormalizer_processor", "absolute_actions_processor")
TO_DEVICE = "device_processor"
WITHOUT_EFFECT = ("to_batch_processor", TO_DEVICE)
EARLIER_NAMES = {"delta_actions_processor": RELATIVE}  # In LeRobot 0.5.
# The steps that our own loaders apply.
OWN_STEPS = {
    "pi05": (*BEFORE, *AFTER, *WITHOUT_EFFECT, *EARLIER_NAMES),
    "smolvla": (
        RENAME, "smolvla_new_line_processor", TOKENIZE, RELATIVE, NORMALISE, *AFTER,
        *WITHOUT_EFFECT,
    ),
}  # fmt: skip


def plain_name(name: str) -> str:
    """A tensor's name, without what a wrapper or a later release added."""
    name = WRAPPERS.sub("", name).replace("action_time_mlp", "time_mlp")
    return re.sub(r"vision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name)
