"""Readers of COCO files and images. docs/coco-files.md says what they repair and refuse."""

from .files import DataError
from .images import ImageFolder
from .regions import RegionCaptions

__all__ = ["DataError", "ImageFolder", "RegionCaptions"]
