"""COCO's AP and AR. The values are pycocotools', but all images are matched at once."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from pycocotools import mask as rle_tools

THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
AREAS = {"": (0, 1e10), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}
LIMITS = (1, 10, 100)  # detections an image and category

Objects = Sequence[Sequence[Any]]  # for each image, its COCO records

# `place` counts the better detections of the same image and category.
FOUND = [("image", "i8"), ("category", "i8"), ("score", "f8"), ("area", "f8"), ("place", "i8")]
TRUTH = [("category", "i8"), ("area", "f8"), ("crowd", "?"), ("credited", "?")]
PAIR = [("found", "i8"), ("truth", "i8"), ("iou", "f8"), ("turn", "i8")]


def coco_metrics(
    truths: Objects, detections: Objects, categories: Mapping[Any, str], iou_type: str
) -> dict[str, float | None]:
    """The 12 values, then `AP/<category>`. Equal scores rank in the order given.

    A truth has category_id, area, iscrowd, and bbox or segmentation (compressed RLE). One with
    `credited=False` turns its match into a false positive, as id 0 does in pycocotools.
    """
    found, truth, pairs = _tables(truths, detections, list(categories), iou_type)
    order = np.lexsort((-found["score"], found["category"]))
    order = order[found["place"][order] < LIMITS[-1]]
    bounds = np.searchsorted(found["category"][order], np.arange(len(categories) + 1))

    ap = {area: np.full((len(categories), len(THRESHOLDS)), np.nan) for area in AREAS}
    ar = {area: np.full((len(categories), len(LIMITS)), np.nan) for area in AREAS}
    for area, (low, high) in AREAS.items():
        ignored = truth["crowd"] | (truth["area"] < low) | (truth["area"] > high)
        hit, excused = _match(pairs, truth, ignored, len(found))
        in_range = (found["area"] >= low) & (found["area"] <= high)
        wanted = np.bincount(truth["category"][~ignored], minlength=len(categories))
        for k in np.flatnonzero(wanted):
            rows = order[bounds[k] : bounds[k + 1]]
            right, places = hit[rows], found["place"][rows]
            wrong = ~right & ~excused[rows] & in_range[rows, None]
            ap[area][k] = [_ap(r, w, wanted[k]) for r, w in zip(right.T, wrong.T, strict=True)]
            ar[area][k] = [right[places < n].sum(0).mean() / wanted[k] for n in LIMITS]

    values = {"AP": ap[""], "AP50": ap[""][:, 0], "AP75": ap[""][:, 5]}
    values |= {f"AP{area}": ap[area] for area in "sml"}
    values |= {f"AR{limit}": ar[""][:, n] for n, limit in enumerate(LIMITS)}
    values |= {f"AR{area}": ar[area][:, -1] for area in "sml"}
    values |= {f"AP/{name}": ap[""][k] for k, name in enumerate(categories.values())}
    return {name: None if np.isnan(v).all() else float(np.nanmean(v)) for name, v in values.items()}


def _ap(right: np.ndarray, wrong: np.ndarray, wanted: int) -> float:
    """The mean over the recall levels of the best precision at that recall or beyond."""
    hits = np.arange(1, right.sum() + 1)
    precision = np.append(hits / (hits + np.cumsum(wrong)[right]), 0)
    best = np.maximum.accumulate(precision[::-1])[::-1]
    return best[np.searchsorted(hits / wanted, RECALLS)].mean()


def _tables(
    truths: Objects, detections: Objects, categories: list[Any], iou_type: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Detections, truths, and the pairs of them that overlap enough to match."""
    number = {category: k for k, category in enumerate(categories)}
    founds, trues, pairs = [np.zeros(0, FOUND)], [np.zeros(0, TRUTH)], [np.zeros(0, PAIR)]
    first_found = first_truth = 0
    for image, (gts, dts) in enumerate(zip(truths, detections, strict=True)):
        dts = [d for d in dts if d["category_id"] in number]
        dts.sort(key=itemgetter("score"), reverse=True)
        rows = [(image, number[d["category_id"]], d["score"], _area(d), 0) for d in dts]
        founds.append(found := np.array(rows, FOUND))
        facts = [
            (number[g["category_id"]], g["area"], g["iscrowd"], g.get("credited", 1)) for g in gts
        ]
        trues.append(truth := np.array(facts, TRUTH))
        if dts and gts:
            crowd = truth["crowd"].tolist()
            iou = np.asarray(rle_tools.iou(_shapes(dts, iou_type), _shapes(gts, iou_type), crowd))
            d, g = np.nonzero((iou >= 0.5) & (found["category"][:, None] == truth["category"]))
            pairs.append(pair := np.zeros(len(d), PAIR))
            pair["found"], pair["truth"], pair["iou"] = first_found + d, first_truth + g, iou[d, g]
        first_found += len(dts)
        first_truth += len(gts)

    found, truth, pair = np.concatenate(founds), np.concatenate(trues), np.concatenate(pairs)
    group = found["image"] * len(categories) + found["category"]
    order = np.argsort(group, kind="stable")
    found["place"][order] = np.arange(len(found)) - np.searchsorted(group[order], group[order])
    pair["turn"] = found["place"][pair["found"]]
    return found, truth, pair[np.lexsort((pair["iou"], pair["found"], pair["turn"]))]


def _area(detection: Any) -> float:
    if box := detection.get("bbox"):  # pycocotools prefers the box, even when it scores masks
        return box[2] * box[3]
    return float(rle_tools.area(detection["segmentation"]))


def _shapes(records: Sequence[Any], iou_type: str) -> Any:
    if iou_type == "segm":
        return [record["segmentation"] for record in records]
    return np.array([r.get("bbox") or rle_tools.toBbox(r["segmentation"]) for r in records], float)


def _match(
    pairs: np.ndarray, truth: np.ndarray, ignored: np.ndarray, detections: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each detection and threshold: did it take a truth that counts, or an ignored one?

    Detections choose in order of score. Those of different images or categories never compete,
    so all the best ones choose in the first turn, all the second best in the next, and so on.
    """
    hit = np.zeros((detections, len(THRESHOLDS)), bool)
    excused = np.zeros_like(hit)
    taken = np.zeros((len(truth), len(THRESHOLDS)), bool)
    turns = np.searchsorted(pairs["turn"], np.arange(1, LIMITS[-1] + 1))
    for turn in filter(len, np.split(pairs, turns)[:-1]):
        found, true, n = turn["found"], turn["truth"], len(turn)
        free = (turn["iou"][:, None] >= THRESHOLDS) & ~taken[true]
        # A detection's pairs stand in rising IoU; any truth that counts beats an ignored one.
        appeal = np.where(free, (np.arange(n) + n * ~ignored[true])[:, None], -1)
        best = np.maximum.reduceat(appeal, np.flatnonzero(np.diff(found, prepend=-1)))
        chosen, level = best[best >= 0] % n, np.nonzero(best >= 0)[1]
        found, true = found[chosen], true[chosen]
        taken[true, level] = ~truth["crowd"][true]
        hit[found, level] = ~ignored[true] & truth["credited"][true]
        excused[found, level] = ignored[true]
    return hit, excused
