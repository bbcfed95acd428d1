"""The COCO tasks on CUDA, with tiny models."""

import json

import pytest
from coco.made import instances
from coco.test_commands import captions, data
from gpu.cards import evaluate, ok, train

from support import weights

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_exact_mode_fine_tunes_a_detector_alike_on_1_and_2_ranks(tmp_path, blocks, precision):
    task = "task=detection", *data(blocks), f"model.name={blocks.detector}", "train.exact=true"
    task += "task.iou_type=segm", f"task.segmenter={blocks.sam}", "train.epochs=2"
    task += "train.batch_size=4", f"train.precision={precision}", f"eval.precision={precision}"
    runs = [train(tmp_path / str(ranks), ranks, *task) for ranks in (1, 2)]
    ok(runs[0] + runs[1])
    assert weights(tmp_path / "1") == weights(tmp_path / "2")
    one, two = (json.loads((tmp_path / n / "coco_results.json").read_text()) for n in "12")
    assert one == two and "segmentation" in one[0]


def test_a_joined_captioner_learns_the_colours(tmp_path, blocks):
    run, scored = tmp_path / "run", tmp_path / "scored"
    task = "task=region_caption", *data(blocks), "task.meteor=false", "task.max_tokens=6"
    task += f"model.encoder={blocks.encoder}", f"model.decoder={blocks.decoder}"
    ok(train(run, 1, *task, "optim.lr=1e-2", "train.max_steps=80"))
    ok(evaluate(scored, 2, f"checkpoint={run}", "eval.batch_size=3"))
    assert json.loads((scored / "coco_results.json").read_text()) == captions(instances())
