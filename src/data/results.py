"""Reads predictions: Muster's own, and COCO result JSON.

Every reader returns one record a photo, with its `id`, in the order of the photos.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .files import DataError, Id, Ids, Record, as_float, as_id, parse_each, read_json, some
from .images import Photo
from .regions import Region
from .shapes import Size, as_box, as_rle, check_runs

log = logging.getLogger(__name__)

RUN_FILE = "predictions.jsonl"
WRONG_DATA = "Give the annotations that it was made for, or remove those entries."


def read_records(path: Path) -> Any:
    """A run folder stands for its predictions."""
    if path.is_dir() and not (path / RUN_FILE).exists():
        raise DataError(f"{path} has no {RUN_FILE}. Name a result file, or a run of evaluate.py.")
    records = read_json(path / RUN_FILE if path.is_dir() else path)
    if isinstance(records, dict):
        inside = "`annotations`" if "annotations" in records else "predictions"
        raise DataError(
            f"{path} holds one JSON object, with the keys {some(records, most=5)}, but a result "
            f"file is a bare list. Save the list of its {inside} alone, with the image and "
            "category ids of the annotations that it is scored against."
        )
    return records


def _id_of(record: Record) -> Id:
    return as_id(record["id" if "id" in record and "image_id" not in record else "image_id"])


def _refuse(path: Path, ids: list[Id], fault: str, remedy: str) -> None:
    if ids:
        raise DataError(f"{path} has {fault} ({len(ids):,}): {some(ids)}. {remedy}")


def one_each(
    path: Path,
    records: Any,
    photos: Sequence[Photo],
    subset: bool,
    parse: Callable[[Record, Photo], Record],
) -> list[Record]:
    """Demands one record a photo, or with `subset` at most one."""
    by_id = {photo.id: photo for photo in photos}
    known = Ids(by_id)
    ids = parse_each(records, _id_of, str(path))
    _refuse(path, [id for id in ids if known[id] is None], "ids that the data lacks", WRONG_DATA)
    counts = Counter(known[id] for id in ids)
    twice = [id for id in counts if counts[id] > 1]
    _refuse(path, twice, "duplicate predictions for these ids", "Keep one of each.")
    if not (subset and counts):
        missing = [id for id in by_id if id not in counts]
        remedy = "To score only the others, set task.subset=true." if counts else "Check the path."
        _refuse(path, missing, "no prediction for these ids", remedy)
    parsed = parse_each(records, lambda r: parse(r, by_id[known[_id_of(r)]]), str(path))
    found = {known[id]: record for id, record in zip(ids, parsed, strict=True)}
    if len(found) < len(by_id):
        log.info("Scoring a subset: %d of %d", len(found), len(by_id))
    return [{"id": id, **found[id]} for id in by_id if id in found]


def caption_of(record: Record) -> str:
    if not isinstance(record["caption"], str):
        raise TypeError("its caption is not a string")
    return record["caption"]


def read_captions(path: Path, photos: Sequence[Photo], subset: bool) -> list[Record]:
    records = read_records(path)
    return one_each(path, records, photos, subset, lambda r, _: {"caption": caption_of(r)})


def read_region_captions(path: Path, regions: Sequence[Region], subset: bool) -> list[Record]:
    """Where a photo has several regions, a record's `id` names one, or else its `image_id` does."""
    images = {region.id: region.image for region in regions if region.image is not None}
    if not images:
        return read_captions(path, regions, subset)
    known_regions = Ids(images)
    known_images = Ids(images.values())
    photos = {*known_images, *map(str, known_images)}

    def by_region(record: Record) -> Record:
        image = images.get(known_regions[record.get("id")])
        if image is not None and image == known_images[record.get("image_id")]:
            return record | {"image_id": record["id"], "is_matched": True}
        return record

    records = parse_each(read_records(path), by_region, str(path))
    unsure = [r.get("image_id") for r in records if "is_matched" not in r]
    may_be_images = unsure and all(isinstance(id, Id) and id in photos for id in unsure)
    if may_be_images and len(records) < len(regions):
        raise DataError(
            f"{path} has captions by image_id, but the photos have several regions each. Give "
            "each caption the `id` of its region's first annotation."
        )
    return one_each(path, records, regions, subset, lambda r, _: {"caption": caption_of(r)})


def read_detections(
    path: Path, photos: Sequence[Photo], categories: dict[Id, str], iou_type: str, subset: bool
) -> list[Record]:
    category_ids = Ids(categories)
    unknown: Counter[Id] = Counter()

    def detection(record: Record, size: Size | None) -> Record:
        if (category := category_ids[record["category_id"]]) is None:
            category = as_id(record["category_id"])
            unknown[category] += 1
        found: Record = {"category_id": category, "score": as_float(record["score"], "score")}
        if record.get("bbox") or not record.get("segmentation"):
            found["bbox"] = as_box(record["bbox"])
        if iou_type == "segm" or "bbox" not in found:
            found["segmentation"] = as_rle(record.get("segmentation"), size)
        return found

    def line(record: Record, photo: Photo) -> Record:
        found = parse_each(record["detections"], lambda r: detection(r, photo.size), "detections")
        return {"detections": found}

    records = read_records(path)
    nested = parse_each(records, lambda record: "detections" in record, str(path))
    if any(nested) or (not nested and path.suffix.lower() != ".json"):
        predictions = one_each(path, records, photos, subset, line)
    else:
        predictions = _grouped(path, records, photos, subset, detection)
    for prediction in predictions:
        masks = [d["segmentation"] for d in prediction["detections"] if "segmentation" in d]
        check_runs(masks, f"{path}, image {prediction['id']}")
    if unknown and categories:
        log.warning(
            "%d detections in %s are not scored, since the annotations lack their category ids: %s",
            *(unknown.total(), path, some(unknown)),
        )
    return predictions


def _grouped(
    path: Path,
    records: Any,
    photos: Sequence[Photo],
    subset: bool,
    parse: Callable[[Record, Size | None], Record],
) -> list[Record]:
    """COCO's flat list cannot tell an image that was skipped from one where nothing was found."""
    sizes = {photo.id: photo.size for photo in photos}
    known = Ids(sizes)
    found: dict[Id, list[Record]] = {id: [] for id in sizes}
    strangers: Counter[Id] = Counter()

    def add(record: Record) -> None:
        if (id := known[record["image_id"]]) is None:
            strangers[record["image_id"]] += 1
        else:
            found[id].append(parse(record, sizes[id]))

    parse_each(records, add, str(path))
    _refuse(path, list(strangers), "image ids that the data lacks", WRONG_DATA)
    if empty := sum(not detections for detections in found.values()):
        subset = subset and empty < len(found)
        fate = "are left out" if subset else "count as finding nothing (see task.subset)"
        log.info("%d of %d images have no detection in %s and %s", empty, len(found), path, fate)
    return [{"id": id, "detections": each} for id, each in found.items() if each or not subset]
