"""What training takes for granted of a plug-in. A breach of most of it would pass in silence."""

from __future__ import annotations

import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oneiro.backend.noise import SceneNoise
from oneiro.config.recipes import architecture_defaults
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Trace
from oneiro.policies.plugins.policy import PluginPolicy

ROWS = 4
ALL, SOME = range(ROWS), (3, 1)
# Both leave room for bf16, whose results vary with the batch. Actions span -1 to 1 here.
SAME_ACTIONS, SAME_LOG_RATIO = 0.02, 0.05
RANGE_MARGIN, EXPLORATION = 0.25, 0.2
NUDGES = (1e-4, 1e-3, 1e-2, 1e-1)

Build = Callable[[Path | None], PluginPolicy]
"""Builds the plug-in again: from a saved folder, or as it was named."""


@dataclass(frozen=True)
class _Trial:
    policy: PluginPolicy
    build: Build
    seen: Observation[np.ndarray]

    def act(self, rows: Sequence[int] = ALL, policy: PluginPolicy | None = None) -> Tensor:
        actions = (policy or self.policy).act(self._observe(rows), self._noise(0))
        return self._scaled(torch.from_numpy(actions))

    def sample(
        self, rows: Sequence[int] = ALL, seed: int = 0, steps: int | None = None
    ) -> tuple[Tensor, Trace]:
        steps = steps or self.policy.chunk
        actions, trace = self.policy.sample(self._observe(rows), steps, self._noise(seed))
        return self._scaled(actions), trace

    def _observe(self, rows: Sequence[int]) -> Observation[np.ndarray]:
        seen, chosen = self.seen, np.array(rows)
        state = None if seen.state is None else seen.state[chosen]
        texts = tuple(seen.instructions[row] for row in rows)
        return Observation(chosen, seen.frames[chosen], state, texts)

    def _noise(self, seed: int) -> SceneNoise:
        return SceneNoise([(seed, row) for row in ALL])

    def _scaled(self, actions: Tensor) -> Tensor:
        action = self.policy.spec.action
        return (actions.cpu() - torch.from_numpy(action.center)) / torch.from_numpy(action.scale)


def run_checks(
    policy: PluginPolicy, build: Build, seen: Observation[np.ndarray]
) -> tuple[dict[str, str], dict[str, str]]:
    """Each check's outcome, and the faults of those that failed. It spoils the policy's weights."""
    own = architecture_defaults(policy.config.architecture, "train").get("grpo", {})
    trial, outcomes, faults = _Trial(policy, build, seen), {}, dict[str, str]()
    for name, check in CHECKS.items():
        # The others could only repeat a fault of the first two.
        if faults.keys() & {"act", "sample"} and name != "sample":
            continue
        if name == "loss" and not hasattr(policy.plugin, "loss"):
            outcomes[name] = "absent"
            continue
        try:
            policy.exploration = own.get("exploration", EXPLORATION)
            check(trial)
        except OneiroError as error:
            faults[name] = str(error)
        except Exception as error:  # The plug-in's code can raise anything.
            faults[name] = _crash(error)
        outcomes[name] = "failed" if name in faults else "passed"
    return outcomes, faults


def _crash(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    libraries = Path(torch.__file__).parent, Path(__file__).parents[2]
    own = [f for f in frames if not any(map(Path(f.filename).is_relative_to, libraries))] or frames
    return (
        f"{own[-1].name} raised {type(error).__name__}: {error} Correct line {own[-1].lineno} of "
        f"{own[-1].filename}."
    )


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().max())


def _act(trial: _Trial) -> None:
    trial.act()
    trial.act([2])


def _sample(trial: _Trial) -> None:
    trial.sample(steps=1)
    together = _layout(trial.sample()[1])
    for row in ALL:
        alone = _layout(trial.sample([row])[1])
        if alone != together:
            key, _ = min(alone.items() ^ together.items())
            raise OneiroError(
                f"The trace's '{key}' is {alone.get(key)} for one batch, and {together.get(key)} "
                "for another. Training joins all traces, so pad it to one size."
            )


def _layout(trace: Trace) -> dict[str, str]:
    return {key: f"{values.dtype} {list(values.shape[1:])}" for key, values in trace.items()}


def _range(trial: _Trial) -> None:
    action = trial.policy.spec.action
    for method, actions in (("act", trial.act()), ("sample", trial.sample()[0])):
        outside = (actions.abs() > 1 + RANGE_MARGIN).float().mean(dim=(0, 1))
        if (outside > 0.5).any():
            number = int((outside > 0.5).nonzero()[0])
            raise OneiroError(
                f"Most of what {method} gives for '{action.names[number]}' lies far outside the "
                f"robot's {action.low[number]:g} to {action.high[number]:g}. Return actions in the "
                "robot's own units, with any normalisation undone."
            )


def _repeatable(trial: _Trial) -> None:
    for method, play in (("act", trial.act), ("sample", lambda: trial.sample()[0])):
        if _gap(play(), play()) > SAME_ACTIONS / 10:
            raise OneiroError(
                f"{method} gave other actions for the same observation and noise. Draw only from "
                "`noise`, never from torch's or NumPy's generator, and keep no memory of calls."
            )


def _rows(trial: _Trial) -> None:
    for method, play in (("act", trial.act), ("sample", lambda rows: trial.sample(rows)[0])):
        if _gap(play(ALL)[list(SOME)], play(SOME)) > SAME_ACTIONS:
            raise OneiroError(
                f"What {method} gives for a row depends on the batch. Pass observation.rows to "
                "noise.normal, and take no statistics over the batch."
            )


def _exploration(trial: _Trial) -> None:
    usual = trial.sample()[0]
    if torch.equal(usual, trial.sample(seed=1)[0]):
        raise OneiroError(
            "sample gave the same actions for other noise, so all rollouts of a group would be "
            "alike. Add a draw from noise.normal."
        )
    trial.policy.exploration /= 4
    if torch.equal(usual, trial.sample()[0]):
        raise OneiroError("sample ignores self.exploration. Scale its noise by that, at each call.")


def _ratio(trial: _Trial) -> None:
    for steps in {1, trial.policy.chunk}:
        # As in training: a few rows of several calls, scored together after all of them.
        first, second = trial.sample(steps=steps)[1], trial.sample(SOME, 1, steps)[1]
        trace = {key: torch.cat([first[key], second[key]])[[4, 0, 3]] for key in first}
        scores = trial.policy.log_prob(trace).detach().cpu()
        log_ratios = (scores - trace["log_prob"].cpu()).sum(dim=(1, 2))
        if (worst := log_ratios[log_ratios.abs().argmax()]).abs() > SAME_LOG_RATIO:
            raise OneiroError(
                f"Under unchanged weights, log_prob makes a sample {float(worst.exp()):.3g} times "
                "as likely as sample did, and not 1. Score with the same formula in both, in "
                "fp32, from the trace alone, and before any clipping."
            )


def _gradients(trial: _Trial) -> None:
    scores = trial.policy.log_prob(trial.sample()[1])
    signs = torch.tensor([1.0, -1.0], device=scores.device).repeat(ROWS // 2)  # As advantages.
    _require_gradients(trial.policy, (scores.sum(dim=(1, 2)) * signs).sum(), "log_prob")


def _loss(trial: _Trial) -> None:
    policy, seen = trial.policy, trial.seen
    inputs = policy.encode_inputs(seen.instructions, seen.state)
    inputs["frames"] = torch.from_numpy(seen.frames)
    action = policy.spec.action
    targets = np.tile(action.center + action.scale / 2, (ROWS, policy.horizon, 1))
    _require_gradients(policy, policy.cloning_loss(inputs, torch.from_numpy(targets)), "loss")


def _require_gradients(policy: PluginPolicy, value: Tensor, method: str) -> None:
    weights = _trained(policy)
    if not (weights and value.requires_grad):
        raise OneiroError(
            f"{method} has no gradient. Run the network in it, without no_grad or detach, and let "
            "the weights that are to learn require a gradient."
        )
    grads = torch.autograd.grad(value, list(weights.values()), allow_unused=True)
    if idle := [name for name, gradient in zip(weights, grads, strict=True) if gradient is None]:
        more = f" and {len(idle) - 3} more" if len(idle) > 3 else ""
        raise OneiroError(
            f"No gradient of {method} reaches {', '.join(idle[:3])}{more}. Use those weights in "
            "it, or freeze them with requires_grad_(False)."
        )
    if not all(gradient.isfinite().all() for gradient in grads):
        raise OneiroError(f"{method} has a NaN gradient. Look for a root or logarithm of zero.")
    if max(float(gradient.abs().max()) for gradient in grads) < 1e-12:
        raise OneiroError(
            f"The gradient of {method} is zero. Keep what was drawn fixed in the trace: do not "
            "work it out again from the noise."
        )


def _trained(policy: PluginPolicy) -> dict[str, Tensor]:
    weights = policy.named_parameters()
    return {name.removeprefix("plugin."): w for name, w in weights if w.requires_grad}


def _precision(trial: _Trial) -> None:
    for name, weight in _trained(trial.policy).items():
        if weight.dtype not in (torch.float32, torch.float64):
            raise OneiroError(
                f"{name} is {weight.dtype}, which would round most updates away. Keep the weights "
                "that learn in float32."
            )


def _factory(trial: _Trial) -> None:
    if trial.build(None).weights_hash() != trial.policy.weights_hash():
        raise OneiroError(
            "Two calls of the factory gave other weights, so a run could not be resumed or "
            "compared with its start. Load them, or draw them from torch's generator."
        )


@torch.no_grad()
def _save(trial: _Trial) -> None:
    """The weights are changed first, to catch a factory that ignores its folder."""
    before, generator = trial.act(), torch.Generator().manual_seed(0)
    for nudge in NUDGES:
        for weight in _trained(trial.policy).values():
            weight.add_(torch.randn(weight.shape, generator=generator).to(weight), alpha=nudge)
        if (moved := _gap(before, after := trial.act())) > 5 * SAME_ACTIONS:
            break
    if not moved:
        raise OneiroError("No weight that learns changes what act gives. Use them in act too.")
    with tempfile.TemporaryDirectory() as folder:
        trial.policy.save(Path(folder))
        loaded = trial.act(policy=trial.build(Path(folder)))
    if loaded.shape != after.shape or _gap(loaded, after) > min(moved / 4, 2 * SAME_ACTIONS):
        raise OneiroError(
            "After save, the factory gave a policy with other actions. Save every weight and "
            "statistic, and load them all from the folder that the factory is given."
        )


CHECKS: dict[str, Callable[[_Trial], None]] = {
    "act": _act,
    "sample": _sample,
    "range": _range,
    "repeatable": _repeatable,
    "rows": _rows,
    "exploration": _exploration,
    "ratio": _ratio,
    "gradients": _gradients,
    "precision": _precision,
    "loss": _loss,
    "factory": _factory,
    "save": _save,  # Last, since it changes the weights.
}
