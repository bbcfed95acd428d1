"""evaluate.py gives the reference values for real COCO files and real model outputs, to 1e-6."""

import json
import shutil

import pytest
from coco.made import expected, metrics, scored, shared, write

from muster.metrics.ptb import tokenize
from muster.tasks.detection import Detection
from muster.tasks.grounded_caption import GroundedCaption, phrase_similarity
from muster.tasks.region_caption import RegionCaption
from support import evaluate, lines, need

EXPORTS = "predictions.jsonl", "coco_results.json"


def assert_close(values, reference):
    assert {name: values[name] for name in reference} == pytest.approx(reference, abs=1e-6)


@pytest.mark.parametrize(
    "number", [2, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 1, 4, 5))]
)
def test_detection(tmp_path, number):
    case = expected()["detection"][number]
    truth, iou_type, subset = str(shared(case["gt"])), case["iou_type"], "image_ids" in case
    keys = f"data.annotations={truth}", f"task.iou_type={iou_type}", f"task.subset={subset}"
    evaluate(tmp_path, "task=detection", *keys, f"predictions={shared(case['results'])}").ok()
    assert_close(metrics(tmp_path), case["metrics"])
    task = Detection(truth, iou_type=iou_type, subset=subset)
    assert all(scored(task, tmp_path / name) == metrics(tmp_path) for name in EXPORTS)


def test_areas_that_are_taken_from_polygons_are_cocos_own(tmp_path):
    case = expected()["detection"][0]
    file = json.loads(shared(case["gt"]).read_text())
    for annotation in file["annotations"]:
        del annotation["area"]
    task = Detection(str(write(tmp_path / "truth.json", file)))
    assert_close(scored(task, shared(case["results"])), case["metrics"])


def test_tokenizer():
    pairs = json.loads(shared("tokenizer/ptb_pairs.json").read_text())
    assert [[raw, tokenize(raw)] for raw, _ in pairs] == pairs


@pytest.mark.parametrize("number", range(4))
def test_captions_without_meteor(number):
    case = expected()["captions"][number]
    task = RegionCaption(str(shared(case["gt"])), meteor=False, subset=True)
    assert_close(scored(task, shared(case["results"])), case["metrics"] | {"METEOR": None})


@pytest.mark.slow
@pytest.mark.parametrize("number", range(4))
def test_captions(tmp_path, number):
    case = expected()["captions"][number]
    need(shutil.which("java"), "METEOR needs Java")
    truth = str(shared(case["gt"]))
    keys = f"data.annotations={truth}", "task.subset=true", f"predictions={shared(case['results'])}"
    evaluate(tmp_path, "task=region_caption", *keys).ok()
    assert_close(metrics(tmp_path), case["metrics"])
    task = RegionCaption(truth, meteor=False, subset=True)
    for name in EXPORTS:
        assert scored(task, tmp_path / name) == metrics(tmp_path) | {"METEOR": None}


@pytest.mark.slow
@pytest.mark.parametrize("number", range(2))
def test_grounded_captions(tmp_path, number):
    case = expected()["gcg"]["splits"][number]
    need(shutil.which("java"), "METEOR needs Java")
    texts, masks = (
        shared(f"gcg/{case['split']}_gcg_coco_{n}_gt.json") for n in ("caption", "mask")
    )
    keys = f"data.captions={texts}", f"data.masks={masks}"
    evaluate(
        tmp_path, "task=grounded_caption", *keys, f"predictions={shared('gcg/predictions')}"
    ).ok()
    name = "recall_skip_instead_of_stop"
    assert_close(metrics(tmp_path), case["metrics"] | {name: case["variants"][name]})
    task = GroundedCaption(None, str(texts), str(masks), meteor=False)
    for name in ("predictions.jsonl", "glamm_results"):
        read = task.read_predictions(tmp_path / name, task.eval_data())
        assert read == lines(tmp_path / "predictions.jsonl")


@pytest.mark.slow
def test_phrase_similarity():
    pairs = expected()["gcg"]["bert_similarity"]
    similar = phrase_similarity(GroundedCaption.text_model)
    assert [similar(a, b) for a, b, _ in pairs] == pytest.approx([p[2] for p in pairs], abs=1e-6)
