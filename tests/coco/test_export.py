"""A detector that was fine-tuned in shards, for use without Muster."""

import pytest
import torch
import transformers
from PIL import Image

import muster
from muster.app import export
from support import local, train


@pytest.mark.slow
def test_transformers_loads_an_exported_detector(tmp_path, blocks):
    run, folder = tmp_path / "run", tmp_path / "exported"
    task = "task=detection", f"data.annotations={blocks.annotations}"
    task += (f"data.train_annotations={blocks.annotations}",)
    task += f"data.images={blocks.images}", f"model.name={blocks.detector}"
    train(run, *task, "train.batch_size=3", "train.epochs=1", "train.strategy=fsdp", *local(2)).ok()
    export.main([str(run), str(folder)])

    model = transformers.AutoModelForObjectDetection.from_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    assert list(model.config.id2label.values()) == ["red", "green", "blue"]
    trained = muster.load(run)
    photo = Image.new("RGB", (90, 60), "red")
    found = model(**processor(images=photo, return_tensors="pt"))
    expected = trained(**trained.processor(images=photo, return_tensors="pt"))
    torch.testing.assert_close(found.logits, expected.logits)
    torch.testing.assert_close(found.pred_boxes, expected.pred_boxes)
