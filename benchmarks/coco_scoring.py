"""Time and peak memory of scoring COCO detections from files, beside pycocotools.

    python benchmarks/coco_scoring.py [--images 5000] [--iou-type bbox|segm] [--growth 10]

Each measurement is a fresh process that reads both files and computes the 12 values.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from pycocotools import mask as rle_tools
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from muster.data.coco import read_coco
from muster.data.results import read_detections
from muster.metrics.detection import coco_metrics

WIDTH, HEIGHT, CATEGORIES, OBJECTS, DETECTIONS = 640, 480, 80, 7, 100


def write_files(folder: Path, images: int, iou_type: str) -> None:
    """Seven objects an image, as in COCO. A third of the detections lie near one of them."""
    rng = np.random.default_rng(0)

    def boxes(count: int) -> np.ndarray:
        return np.hstack([rng.uniform(0, 300, (count, 2)), rng.uniform(3, 13, (count, 2)) ** 2])

    def shapes(boxes: np.ndarray) -> list[dict]:
        if iou_type == "bbox":
            return [{"bbox": box} for box in boxes.round(2).tolist()]
        rles = rle_tools.frPyObjects(boxes, HEIGHT, WIDTH)
        return [{"segmentation": rle | {"counts": rle["counts"].decode()}} for rle in rles]

    annotations, results = [], []
    for image in range(1, images + 1):
        true, kinds = boxes(OBJECTS), rng.integers(1, CATEGORIES + 1, OBJECTS)
        for box, kind, shape in zip(true.tolist(), kinds.tolist(), shapes(true), strict=True):
            crowd, area = int(rng.random() < 0.01), box[2] * box[3]
            record = {"id": len(annotations) + 1, "image_id": image, "category_id": kind}
            annotations.append(record | {"bbox": box, "area": area, "iscrowd": crowd} | shape)
        found, labels = boxes(DETECTIONS), rng.integers(1, CATEGORIES + 1, DETECTIONS)
        near = rng.integers(0, OBJECTS, DETECTIONS // 3)
        found[: len(near)] = true[near] * rng.normal(1, 0.05, (len(near), 4))
        labels[: len(near)] = kinds[near]
        scores = rng.random(DETECTIONS).round(3).tolist()
        results += [
            {"image_id": image, "category_id": label, "score": score} | shape
            for label, score, shape in zip(labels.tolist(), scores, shapes(found), strict=True)
        ]
    truth = {
        "images": [{"id": n + 1, "width": WIDTH, "height": HEIGHT} for n in range(images)],
        "categories": [{"id": n + 1, "name": f"kind {n + 1}"} for n in range(CATEGORIES)],
        "annotations": annotations,
    }
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "results.json").write_text(json.dumps(results))


def muster(folder: Path, iou_type: str) -> list[float]:
    coco = read_coco(folder / "truth.json", iou_type)
    found = read_detections(folder / "results.json", coco.photos, coco.categories, iou_type, False)
    truths, detections = [p.annotations for p in coco.photos], [p["detections"] for p in found]
    metrics = coco_metrics(truths, detections, coco.categories, iou_type)
    return [-1 if value is None else value for value in metrics.values()][:12]


def pycocotools(folder: Path, iou_type: str) -> list[float]:
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(folder / "truth.json")
        scorer = COCOeval(truth, truth.loadRes(str(folder / "results.json")), iou_type)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return scorer.stats.tolist()


def measure(scorer, folder: Path, iou_type: str) -> tuple[float, float, list[float]]:
    start = time.process_time()  # both use one core, and this ignores other load
    values = scorer(folder, iou_type)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, peak / (1e6 if sys.platform == "darwin" else 1e3), values


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--iou-type", choices=["bbox", "segm"], default="bbox")
    parser.add_argument("--growth", type=int, default=10, help="1 leaves the larger run out")
    args = parser.parse_args()

    def run(scorer, images: int) -> tuple[float, float, list[float]]:
        seconds, peak, values = apart(measure, scorer, folder, args.iou_type)
        print(f"{scorer.__name__:12}{images:8,} x {DETECTIONS}{seconds:8.1f} s{peak:8,.0f} MB")
        return seconds, peak, values

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        apart(write_files, folder, args.images, args.iou_type)
        theirs, ours = run(pycocotools, args.images), run(muster, args.images)
        gap = np.abs(np.subtract(ours[2], theirs[2])).max()
        print(f"{theirs[0] / ours[0]:.1f}x as fast; the 12 values differ by at most {gap:.0e}")
        if args.growth > 1:
            apart(write_files, folder, args.images * args.growth, args.iou_type)
            large = run(muster, args.images * args.growth)
            seconds, memory = large[0] / ours[0], large[1] / ours[1]
            print(f"{args.growth}x the input: {seconds:.1f}x the time, {memory:.1f}x the memory")
    if gap > 1e-9:
        sys.exit("The scorers disagree.")


if __name__ == "__main__":
    main()
