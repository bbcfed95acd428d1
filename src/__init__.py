"""Muster: same answer, nothing lost, no silent hang, no waiting."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import muster` needs neither Hydra nor torch."""
    if name == "load":
        return import_module("muster.app.loading").load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
