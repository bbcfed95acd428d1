"""The default models, from the Hugging Face Hub, on a few real photos."""

import json

import numpy as np
import pytest
from coco.made import expected, metrics, shared, write

from muster.metrics.grounding import mask_ious
from support import evaluate, lines, local, train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real models")]  # one at a time
PATIENCE = 1500  # seconds, with downloads, on a busy machine


def photos():
    return f"data.images={shared('coco/val2017')}"


def first_photos(name, count):
    file = json.loads(shared(f"coco/annotations/{name}_val2017.json").read_text())
    file["images"] = file["images"][:count]
    ids = [image["id"] for image in file["images"]]
    return file | {"annotations": [a for a in file["annotations"] if a["image_id"] in ids]}


def test_detr_gives_its_known_ap_and_the_same_predictions_on_1_and_2_ranks(tmp_path):
    case, one, two = expected()["detection"][2], tmp_path / "one", tmp_path / "two"
    task = "task=detection", f"data.annotations={shared(case['gt'])}", photos()
    evaluate(two, *task, "eval.limit=20", *local(2)).ok(PATIENCE)
    assert metrics(two)["AP"] == pytest.approx(case["metrics"]["AP"], abs=0.005)
    evaluate(one, *task, "eval.limit=3").ok(PATIENCE)
    assert lines(one / "predictions.jsonl") == lines(two / "predictions.jsonl")[:3]


def test_detr_is_fine_tuned_on_categories_of_ones_own(tmp_path):
    file, run, scored = first_photos("instances", 2), tmp_path / "run", tmp_path / "scored"
    file["categories"] = [{"id": 0, "name": "appliance"}, {"id": 5, "name": "TV"}]
    ids = {72: 5, 78: 0, 79: 0, 82: 0}
    kept = [a for a in file["annotations"] if a["category_id"] in ids]
    file["annotations"] = [a | {"category_id": ids[a["category_id"]]} for a in kept]
    task = "task=detection", f"data.annotations={write(tmp_path / 'own.json', file)}", photos()
    task += (f"data.train_annotations={tmp_path / 'own.json'}",)
    task += "model.image_size={shortest_edge:256,longest_edge:384}", "task.flip=false"
    task += "train.batch_size=2", "train.max_steps=6", "train.log_every=1"
    train(run, *task, "schedule.warmup_steps=0").ok(PATIENCE)
    losses = [row["train/loss_ce"] for row in lines(run / "metrics.jsonl")]
    assert losses[-1] < 0.8 * losses[0]
    assert metrics(run)["AP/TV"] > 0.1  # a label that DETR knew keeps its weights
    evaluate(scored, f"checkpoint={run}").ok(PATIENCE)
    assert metrics(scored) == metrics(run)


def test_the_joined_captioner_trains_and_is_evaluated(tmp_path):
    run, scored = tmp_path / "run", tmp_path / "scored"
    truth = write(tmp_path / "captions.json", first_photos("captions", 2))
    task = "task=region_caption", f"data.annotations={truth}", photos(), "task.meteor=false"
    task += f"data.train_annotations={truth}", "task.max_tokens=12"
    task += "train.batch_size=5", "train.max_steps=6", "train.log_every=1"
    train(run, *task, "schedule.warmup_steps=0").ok(PATIENCE)
    losses = [row["train/loss"] for row in lines(run / "metrics.jsonl")]
    assert losses[-1] < losses[0] - 1
    evaluate(scored, f"checkpoint={run}").ok(PATIENCE)
    assert metrics(scored) == metrics(run) and metrics(run)["ROUGE_L"] > 0.1


def test_detr_and_sam_give_the_reference_masks(tmp_path):
    keys = [f"data.{n}s={shared(f'gcg/val_gcg_coco_{n}_gt.json')}" for n in ("caption", "mask")]
    task = "task=grounded_caption", *keys, photos(), "task.meteor=false", "eval.limit=1"
    evaluate(tmp_path, *task).ok(PATIENCE)
    [ours] = lines(tmp_path / "predictions.jsonl")
    theirs = json.loads(shared(f"gcg/predictions/{ours['id']}.json").read_text())
    assert sorted(ours["phrases"]) == sorted(theirs["phrases"])
    assert np.nanmax(mask_ious(theirs["pred_masks"], ours["pred_masks"]), axis=1).min() > 0.95
    assert metrics(tmp_path)["mIoU"] > 0.5 and metrics(tmp_path)["recall"] > 0.5
