"""The reference values for real COCO files and real model outputs, each to 1e-6."""

import json
import shutil

import pytest
from coco.made import expected, scored, shared, write

from muster.metrics.ptb import tokenize
from muster.tasks.detection import Detection
from muster.tasks.grounded_caption import GroundedCaption, phrase_similarity
from muster.tasks.region_caption import RegionCaption
from support import need


def assert_close(metrics, reference):
    assert {name: metrics[name] for name in reference} == pytest.approx(reference, abs=1e-6)


@pytest.mark.parametrize("number", range(6))
def test_detection(number):
    case = expected()["detection"][number]
    task = Detection(str(shared(case["gt"])), iou_type=case["iou_type"], subset="image_ids" in case)
    assert_close(scored(task, shared(case["results"])), case["metrics"])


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


@pytest.mark.parametrize("meteor", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("number", range(4))
def test_captions(number, meteor):
    case = expected()["captions"][number]
    need(not meteor or shutil.which("java"), "METEOR needs Java")
    task = RegionCaption(str(shared(case["gt"])), meteor=meteor, subset=True)
    reference = case["metrics"] | ({} if meteor else {"METEOR": None})
    assert_close(scored(task, shared(case["results"])), reference)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(2))
def test_grounded_captions(number):
    case = expected()["gcg"]["splits"][number]
    need(shutil.which("java"), "METEOR needs Java")
    files = (str(shared(f"gcg/{case['split']}_gcg_coco_{n}_gt.json")) for n in ("caption", "mask"))
    name = "recall_skip_instead_of_stop"
    reference = case["metrics"] | {name: case["variants"][name]}
    assert_close(scored(GroundedCaption(None, *files), shared("gcg/predictions")), reference)


@pytest.mark.slow
def test_phrase_similarity():
    pairs = expected()["gcg"]["bert_similarity"]
    similar = phrase_similarity(GroundedCaption.text_model)
    assert [similar(a, b) for a, b, _ in pairs] == pytest.approx([p[2] for p in pairs], abs=1e-6)
