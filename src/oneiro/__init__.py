"""Oneiro improves a robot policy inside a learned world model, and measures whether it worked.

The supported interface is the `oneiro` command and the names in `__all__`.
"""

from oneiro.core.errors import OneiroError

__version__ = "0.1.0"
__all__ = ["OneiroError", "__version__"]
