"""Datasets and readers. docs/data.md and docs/shipped-tasks.md describe them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .files import DataError
from .mixture import Mixture

if TYPE_CHECKING:
    from .images import ImageFolder
    from .records import Records
    from .regions import RegionCaptions

__all__ = ["DataError", "ImageFolder", "Mixture", "Records", "RegionCaptions"]

_MODULES = {"ImageFolder": ".images", "Records": ".records", "RegionCaptions": ".regions"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports a reader on first use, so that a run that needs none starts sooner."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)
