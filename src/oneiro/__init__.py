"""Oneiro improves a robot policy inside a learned world model, and measures whether it worked.

The supported interface is the `oneiro` command and the names in `__all__`.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from oneiro.core.errors import OneiroError

# On a busy machine, a spinning thread takes the core from the one that it waits for. OpenMP reads
# this once, when PyTorch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

__version__ = "0.1.0"
__all__ = [
    "AuditResult",
    "CollectResult",
    "EvaluationResult",
    "ExportResult",
    "FitPolicyResult",
    "FitWorldResult",
    "ImproveResult",
    "LoadedPolicy",
    "OneiroError",
    "TrainResult",
    "WorldModelEnv",
    "__version__",
    "audit",
    "collect",
    "compare",
    "evaluate",
    "export",
    "fit_policy",
    "fit_world",
    "improve",
    "load_policy",
    "make_env",
    "train",
]

# Most of these need PyTorch, which takes seconds to import, so each is imported when first used.
_MODULES = {
    "AuditResult": "oneiro.api.results",
    "CollectResult": "oneiro.api.results",
    "EvaluationResult": "oneiro.api.results",
    "ExportResult": "oneiro.api.results",
    "FitPolicyResult": "oneiro.api.results",
    "FitWorldResult": "oneiro.api.results",
    "ImproveResult": "oneiro.api.results",
    "LoadedPolicy": "oneiro.api.policy",
    "TrainResult": "oneiro.api.results",
    "WorldModelEnv": "oneiro.api.vector_env",
    "audit": "oneiro.api.audit",
    "collect": "oneiro.api.collect",
    "compare": "oneiro.api.compare",
    "evaluate": "oneiro.api.evaluate",
    "export": "oneiro.api.export",
    "fit_policy": "oneiro.api.fit_policy",
    "fit_world": "oneiro.api.fit_world",
    "improve": "oneiro.api.improve",
    "load_policy": "oneiro.api.policy",
    "make_env": "oneiro.api.env",
    "train": "oneiro.api.train",
}

if TYPE_CHECKING:
    from oneiro.api.audit import audit
    from oneiro.api.collect import collect
    from oneiro.api.compare import compare
    from oneiro.api.env import make_env
    from oneiro.api.evaluate import evaluate
    from oneiro.api.export import export
    from oneiro.api.fit_policy import fit_policy
    from oneiro.api.fit_world import fit_world
    from oneiro.api.improve import improve
    from oneiro.api.policy import LoadedPolicy, load_policy
    from oneiro.api.results import (
        AuditResult,
        CollectResult,
        EvaluationResult,
        ExportResult,
        FitPolicyResult,
        FitWorldResult,
        ImproveResult,
        TrainResult,
    )
    from oneiro.api.train import train
    from oneiro.api.vector_env import WorldModelEnv
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'oneiro' has no attribute '{name}'")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
