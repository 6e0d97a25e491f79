"""The names of LeRobot's files and tensors."""

import re

CONFIG_FILE = "config.json"
PROCESSOR_FILE, POSTPROCESSOR_FILE = "policy_preprocessor.json", "policy_postprocessor.json"
ADAPTER_FILE, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WRAPPERS = re.compile(r"^((model|module)\.)+|(_(fsdp|checkpoint)_wrapped_module|_orig_mod)\.")


def plain_name(name: str) -> str:
    """A tensor's name, without what a wrapper or a later release added."""
    name = WRAPPERS.sub("", name).replace("action_time_mlp", "time_mlp")
    return re.sub(r"vision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name)
