"""LeRobot's own network and processors, built from a vetted checkpoint."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from oneiro.backend.weights import misfits, non_finite, read_tensors, refuse_faults
from oneiro.core.errors import OneiroError, install_command, needing_extra
from oneiro.core.files import read_json
from oneiro.core.spec import Spec
from oneiro.policies.lerobot.names import CONFIG_FILE, POSTPROCESSOR_FILE, PROCESSOR_FILE
from oneiro.policies.lerobot.processors import TOKENIZE
from oneiro.policies.plugins.smolvla.checkpoint import Checkpoint, text_folder
from oneiro.policies.plugins.smolvla.policy import TRAINED, SmolVla

DEVICE_STEP = "device_processor"


def build_smolvla(checkpoint: Checkpoint, robot: Spec) -> SmolVla:
    folder = checkpoint.folder
    package = "lerobot" if sys.version_info >= (3, 12) else "lerobot, and so Python 3.12 or later"
    with needing_extra(f"{folder} is a SmolVLA, which", package, "smolvla"):
        import draccus
        from lerobot.policies.factory import make_pre_post_processors
        from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
        from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
        from lerobot.processor import DeviceProcessorStep
        from transformers.initialization import no_init_weights

    table = {k: v for k, v in read_json(folder / CONFIG_FILE).items() if k != "type"} | {
        "vlm_model_name": str(text_folder(checkpoint.backbone, folder, "smolvlm")),
        "load_vlm_weights": False,  # The checkpoint holds them all.
        "device": "cpu",
        "trust_remote_code": False,
        "compile_model": False,
        "use_amp": False,
        "use_cache": True,
        "rtc_config": None,
    }
    before, after = (
        {DEVICE_STEP: {"device": "cpu"}} if DEVICE_STEP in checkpoint.steps[name] else {}
        for name in (PROCESSOR_FILE, POSTPROCESSOR_FILE)
    )
    # Padding is masked, and gives all traces one size.
    tokenizer = str(text_folder(checkpoint.tokenizer, folder))
    before[TOKENIZE] = {"tokenizer_name": tokenizer, "padding": "max_length"}
    with _explained(checkpoint):
        config = draccus.decode(SmolVLAConfig, table)
        with no_init_weights():
            network = SmolVLAPolicy(config)
        network.model.vlm_with_expert.vlm.tie_weights()  # That was skipped too.
        pipelines = make_pre_post_processors(
            config, folder, preprocessor_overrides=before, postprocessor_overrides=after
        )
    for pipeline in pipelines:  # The other steps follow their tensors, which we place.
        pipeline.steps = [s for s in pipeline.steps if not isinstance(s, DeviceProcessorStep)]
    _fill(network, checkpoint)
    return SmolVla(network, pipelines[0], pipelines[1], checkpoint, robot)


@contextmanager
def _explained(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # LeRobot and transformers raise whatever a bad file leads to.
        raise OneiroError(
            f"LeRobot could not read {checkpoint.folder} ({type(error).__name__}: {error!s:.400}). "
            f"Restore its files, and run `{install_command('smolvla')}` for the right packages."
        ) from None


def _fill(network: nn.Module, checkpoint: Checkpoint) -> None:
    """Each weight keeps its stored precision. LeRobot's loader only logs those that it missed."""
    stored = {n: t for path in checkpoint.weights for n, t in read_tensors(path).items()}
    expected: dict[str, Any] = network.state_dict(keep_vars=True)
    filled = {id(expected[name]) for name in stored if name in expected}  # Some may be tied.
    faults = [f"{name} is missing" for name, weight in expected.items() if id(weight) not in filled]
    faults += misfits(stored, expected)
    faults += non_finite(stored)
    refuse_faults(checkpoint.folder, faults)
    for name, tensor in stored.items():
        merged = checkpoint.adapter.applied(name, tensor) if checkpoint.adapter else tensor
        # What learns is held in fp32, so an adapter's change to it need not be rounded.
        dtype = merged.dtype if name.startswith(TRAINED) else tensor.dtype
        expected[name].data = merged.to(dtype, copy=True)
