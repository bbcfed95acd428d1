"""Regions of photos, with their captions."""

import logging
import os
from dataclasses import dataclass

from .coco import read_coco
from .files import Id, Record
from .images import Photo
from .shapes import corners

log = logging.getLogger(__name__)


@dataclass
class Region(Photo):
    box: list[float] | None = None  # x1 y1 x2 y2; None for a whole photo of unknown size
    image: Id | None = None  # its photo's id, where its own is another

    @property
    def references(self) -> list[str]:
        return [a["caption"] for a in self.annotations if a["caption"]]


def read_regions(path: str | os.PathLike[str]) -> list[Region]:
    """One region for each distinct pair of image and box, in the order of the images."""
    photos = read_coco(path, "caption").photos
    annotated = any(photo.annotations for photo in photos)
    regions = []
    for photo in photos:
        whole = [0.0, 0.0, *photo.size] if photo.size else []
        by_box: dict[tuple[float, ...], list[Record]] = {} if annotated else {tuple(whole): []}
        for annotation in photo.annotations:
            by_box.setdefault(tuple(annotation["bbox"] or whole), []).append(annotation)
        regions += [
            Region(photo.id, photo.file_name, photo.size, group, corners([*box]) if box else None)
            for box, group in by_box.items()
        ]
    if len({region.id for region in regions}) < len(regions):
        ids = [region.annotations[0]["id"] for region in regions]
        if len(set(ids) - {None}) < len(ids):
            log.info("Annotation ids in %s cannot tell regions apart: numbering them from 1", path)
            ids = list(range(1, len(ids) + 1))
        for region, id in zip(regions, ids, strict=True):
            region.image = region.id
            region.id = id
    return regions


class RegionCaptions(list[tuple[Id, str, list[float] | None, str]]):
    """Each region's `(id, file name, box as x1 y1 x2 y2, first caption)`."""

    def __init__(self, annotation_file: str | os.PathLike[str]) -> None:
        super().__init__(
            (region.id, region.file_name, region.box, next(iter(region.references), ""))
            for region in read_regions(annotation_file)
        )
