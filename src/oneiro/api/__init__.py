"""The Python API. `oneiro/__init__.py` exports it, and docs/python.md describes it."""
