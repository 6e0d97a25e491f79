"""LeRobot's own network and processors, built from a vetted checkpoint."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from oneiro.backend.weights import misfits, non_finite, refuse_faults
from oneiro.core.errors import OneiroError, install_advice, needing_extra
from oneiro.core.files import fingerprint, read_json
from oneiro.core.interfaces import Plugin
from oneiro.core.residual import BaseRecord
from oneiro.core.spec import Spec
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.policies.config import PolicyConfig
from oneiro.policies.folders import own_config
from oneiro.policies.in_lerobot.network import processor_overrides
from oneiro.policies.inventory import processor_states, read_weights, require_accounted
from oneiro.policies.lerobot.names import CONFIG_FILE, TOKENIZE
from oneiro.policies.plugins.checkpoint import PluginCheckpoint, checked_plugin
from oneiro.policies.plugins.saved import read_saved
from oneiro.policies.smolvla.policy import TRAINED, SmolVla
from oneiro.policies.smolvla.spec import SmolVlaSpec, read_spec, text_folder
from oneiro.policies.vla.peft_adapter import find_adapter


class SmolVlaCheckpoint(PluginCheckpoint):
    @staticmethod
    def build_plugin(
        folder: Path, architecture: str, options: VlaOptions, robot: Spec
    ) -> tuple[str | None, Plugin, PolicyConfig]:
        if own := own_config(folder):
            read_saved(folder)
        else:
            require_accounted(folder, processor_states(folder))
        spec = read_spec(folder, options.over(own.vla) if own and own.vla else options)
        plugin = checked_plugin(lambda: _build(spec, robot), architecture)
        base = own.trained_from if own else fingerprint(folder)
        return None, plugin, PolicyConfig(architecture, robot, vla=spec.options, trained_from=base)

    def as_base(self, place: str) -> BaseRecord:
        return replace(super().as_base(place), vla=self.config.vla or NO_OPTIONS)

    def other_folders(self) -> list[Path]:
        return [adapter.base] if (adapter := find_adapter(self.folder)) else []


def _build(spec: SmolVlaSpec, robot: Spec) -> SmolVla:
    folder = spec.folder
    with needing_extra(f"{folder} is a SmolVLA, which", "lerobot", "smolvla"):
        import draccus
        from lerobot.policies.factory import make_pre_post_processors
        from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
        from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
        from lerobot.processor import DeviceProcessorStep
        from transformers.initialization import no_init_weights

    table = {k: v for k, v in read_json(folder / CONFIG_FILE).items() if k != "type"} | {
        "vlm_model_name": str(text_folder(spec.backbone, folder, "smolvlm")),
        "load_vlm_weights": False,  # The checkpoint holds them all.
        "device": "cpu",
        "trust_remote_code": False,
        "compile_model": False,
        "use_amp": False,
        "use_cache": True,
        "rtc_config": None,
    }
    overrides = processor_overrides(folder, "cpu")
    # Padding is masked, and gives all traces one size.
    tokenizer = str(text_folder(spec.tokenizer, folder))
    tokenizing = {"tokenizer_name": tokenizer, "padding": "max_length"}
    overrides["preprocessor_overrides"][TOKENIZE] = tokenizing
    try:
        config = draccus.decode(SmolVLAConfig, table)
        with no_init_weights():
            network = SmolVLAPolicy(config)
        network.model.vlm_with_expert.vlm.tie_weights()  # That was skipped too.
        before, after = make_pre_post_processors(config, folder, **overrides)
    except Exception as error:  # LeRobot and transformers raise whatever a bad file leads to.
        raise OneiroError(
            f"LeRobot could not read {folder} ({type(error).__name__}: {error!s:.400}). "
            f"Restore its files, or install the right packages. {install_advice('smolvla')}"
        ) from None
    for pipeline in (before, after):  # The other steps follow their tensors, which we place.
        pipeline.steps = [s for s in pipeline.steps if not isinstance(s, DeviceProcessorStep)]
    _fill(network, spec)
    return SmolVla(network, before, after, spec, robot)


def _fill(network: nn.Module, spec: SmolVlaSpec) -> None:
    """Each weight keeps its stored precision. LeRobot's loader only logs those that it missed."""
    stored = read_weights(spec.weights_folder)
    expected: dict[str, Any] = network.state_dict(keep_vars=True)
    filled = {id(expected[name]) for name in stored if name in expected}  # Some may be tied.
    faults = [f"{name} is missing" for name, weight in expected.items() if id(weight) not in filled]
    faults += misfits(stored, expected)
    faults += non_finite(stored)
    refuse_faults(spec.folder, faults)
    for name, tensor in stored.items():
        merged = spec.adapter.applied(name, tensor) if spec.adapter else tensor
        # What learns is held in fp32, so an adapter's change to it need not be rounded.
        dtype = merged.dtype if name.startswith(TRAINED) else tensor.dtype
        expected[name].data = merged.to(dtype, copy=True)
