"""Oneiro improves a robot policy inside a learned world model, and measures whether it worked.

The supported interface is the `oneiro` command and the names in `__all__`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from oneiro.core.errors import OneiroError

__version__ = "0.1.0"
__all__ = [
    "LoadedPolicy",
    "OneiroError",
    "WorldModelEnv",
    "__version__",
    "load_policy",
    "make_env",
]

# These need PyTorch, which takes seconds to import, so each is imported when it is first used.
_MODULES = {
    "LoadedPolicy": "oneiro.api.policy",
    "WorldModelEnv": "oneiro.api.vector_env",
    "load_policy": "oneiro.api.policy",
    "make_env": "oneiro.api.env",
}

if TYPE_CHECKING:
    from oneiro.api.env import make_env
    from oneiro.api.policy import LoadedPolicy, load_policy
    from oneiro.api.vector_env import WorldModelEnv
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'oneiro' has no attribute '{name}'")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
