"""The tasks' own logic, on tiny models and without the engine."""

import json
import logging
from functools import partial

import pytest
import torch
from coco.made import (
    HEIGHT,
    WIDTH,
    instances,
    official,
    tiny_chat_model,
    tiny_detector,
    write,
)
from PIL import Image

from muster.data.regions import Region
from muster.engine import InputError
from muster.tasks.detection import Detection
from muster.tasks.grounded_caption import DetectAndSegment, GroundedCaption
from muster.tasks.region_caption import RegionCaption, crop, load_captioner
from muster.tasks.vision import detect, load_detector


def on_one_set(task, annotations, *more, **options):
    """A task that trains on the file that it is evaluated on."""
    return task(annotations, *more, train_annotations=annotations, **options)


@torch.no_grad()
def predicted(task, make):
    data = task.eval_data()
    model = task.build_model(make).eval()
    return task.predict(model, task.collate([data[n] for n in range(len(data))]))


@pytest.mark.parametrize("labels", [["red", "green", "blue"], ["blue", "red"]])
def test_a_new_head_keeps_the_rows_of_known_labels(blocks, labels):
    old, new = (load_detector(blocks.detector, labels=x).state_dict() for x in (None, labels))
    head = "class_labels_classifier.weight"
    assert len(new[head]) == len(labels) + 1
    assert new[head][[labels.index("blue"), labels.index("red"), -1]].equal(old[head][[0, 2, 3]])
    assert all(value.equal(old[key]) for key, value in new.items() if "class" not in key)


def test_categories_are_matched_by_name_to_the_stored_ones(blocks, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    trainer = on_one_set(Detection, blocks.annotations, blocks.images)
    trainer.train_data()
    file, ids = instances(), {1: 90, 7: 0, 90: 1}
    for record in file["categories"] + file["annotations"]:
        key = "id" if "name" in record else "category_id"
        record[key] = ids[record[key]]
    file["categories"].append({"id": 5, "name": "mauve"})
    task = on_one_set(Detection, str(write(tmp_path / "other.json", file)), blocks.images)
    task.load_state_dict(json.loads(json.dumps(trainer.state_dict())))
    task.build_model(partial(load_detector, blocks.detector))
    assert task.category_of == {0: 90, 1: 0, 2: 1}
    assert "red 1 -> 90" in caplog.text and "miss them: mauve" in caplog.text
    with pytest.raises(InputError, match="began without these categories: mauve"):
        task.train_data()
    with pytest.raises(InputError, match=r"knows none .*red, green.* It knows: cat"):
        trainer.match_categories({0: "cat"})


def test_names_match_whatever_their_case_spacing_and_composition(tmp_path):
    file = instances()
    for record, name in zip(
        file["categories"], ["Hot\xa0Dog", "traffic_light", "Ba\u0308r"], strict=True
    ):
        record["name"] = name
    task = Detection(str(write(tmp_path / "truth.json", file)))
    assert task.match_categories({0: "bär", 1: "hot dog", 2: "traffic light"}) == {
        0: 90,
        1: 1,
        2: 7,
    }


def test_targets_leave_out_crowds_and_stay_on_their_objects(blocks, tmp_path):
    file = instances(2)
    first, second, third, fourth = file["annotations"]
    second["iscrowd"], third["bbox"], fourth["bbox"] = 1, [200, 0, 5, 5], [48, 32, 500, 500]
    data = on_one_set(
        Detection, str(write(tmp_path / "truth.json", file)), blocks.images
    ).train_data()
    centres = set()
    for _ in range(40):
        target, image = data[0]
        [[x, y, width, height]] = (
            (target["boxes"] * torch.tensor([WIDTH, HEIGHT] * 2)).round().tolist()
        )
        assert [width, height] == first["bbox"][2:] and image.getpixel((x, y)) == (255, 0, 0)
        centres.add(x)
    assert centres == {12, WIDTH - 12}
    data.flip = False
    assert data[1][0]["boxes"].tolist() == [[0.75, 0.75, 0.5, 0.5]]


@pytest.mark.parametrize("kind", ["Detr", "Yolos"])
def test_photos_of_two_shapes_and_one_without_objects(blocks, tmp_path, kind):
    task = on_one_set(Detection, blocks.annotations, blocks.images, flip=False)
    target, wide = task.train_data()[0]
    model = task.build_model(partial(load_detector, str(tiny_detector(tmp_path, ["x"], kind))))
    tall, nothing = wide.rotate(90, expand=True), {key: value[:0] for key, value in target.items()}
    batch = task.collate([(target, wide), (nothing, tall)])
    assert ("pixel_mask" in batch) == (batch["pixel_values"].shape[-2:] != (HEIGHT, WIDTH))
    loss, count, terms = task.loss(model, batch)
    assert count == 2 and loss.item() == pytest.approx(
        (terms["loss_ce"] + 5 * terms["loss_bbox"] + 2 * terms["loss_giou"]).item()
    )
    rest, backbone, head = (group["params"] for group in task.parameter_groups(model))
    assert len(rest + backbone + head) == len(list(model.parameters()))
    assert head[-1].shape == (4,) and bool(backbone) == (kind == "Detr")
    model.eval()
    assert detect(model, [wide, tall], 0) == detect(model, [wide], 0) + detect(model, [tall], 0)


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_exported_detections_score_the_same_in_pycocotools(blocks, tmp_path, iou_type):
    task = on_one_set(
        Detection, blocks.annotations, blocks.images, iou_type=iou_type, segmenter=blocks.sam
    )
    task.train_data()
    predictions = predicted(task, partial(load_detector, blocks.detector))
    task.export(predictions, task.eval_data(), tmp_path)
    found = json.loads((tmp_path / "coco_results.json").read_text())
    assert len(found) == 30 and {"bbox": "bbox", "segm": "segmentation"}[iou_type] in found[0]
    # Random weights find nothing, so some of their detections are made the truth.
    file = instances() | {
        "annotations": [
            r | {"id": n + 1, "area": 9, "iscrowd": 0} for n, r in enumerate(found[::2])
        ]
    }
    task = Detection(str(write(tmp_path / "truth.json", file)), iou_type=iou_type)
    assert task.score(predictions, task.eval_data()) == pytest.approx(
        official(file, found, iou_type)
    )
    assert len(list((tmp_path / "samples").iterdir())) == 5


def test_without_annotations_it_predicts_and_scores_nothing(blocks, tmp_path):
    make_captioner = partial(load_captioner, None, blocks.encoder, blocks.decoder)
    for task, make in [
        (Detection(images=blocks.images), partial(load_detector, blocks.detector)),
        (RegionCaption(images=blocks.images, max_tokens=2), make_captioner),
    ]:
        predictions = predicted(task, make)
        assert [p["id"] for p in predictions] == ["10", "11", "12", "8", "9"]
        task.export(predictions, task.eval_data(), tmp_path)
        assert json.loads((tmp_path / "coco_results.json").read_text())[0]["image_id"] == "10"
        assert task.score(predictions, task.eval_data()) == {}


def test_a_crop_stays_inside_its_photo():
    image = Image.new("RGB", (40, 30))
    for box, size in [(None, (40, 30)), ([-5, 2.5, 10.1, 99], (11, 28)), ([5, 5, 5, 5], (4, 4))]:
        assert crop(Region(1, "a.jpg", box=box), image).size == size
    with pytest.raises(InputError, match=r"region 1 lies outside a\.jpg"):
        crop(Region(1, "a.jpg", box=[50, 0, 60, 10]), image)


def test_the_caption_loss_is_a_sum_over_tokens(blocks):
    task = on_one_set(RegionCaption, blocks.annotations, blocks.images)
    data = task.train_data()
    data.photos[1].annotations[0]["caption"] = "green"
    model = task.build_model(partial(load_captioner, None, blocks.encoder, blocks.decoder)).eval()
    parts = [task.loss(model, task.collate([data[n]])) for n in (0, 1)]
    loss, count = task.loss(model, task.collate([data[0], data[1]]))
    assert (count, parts[1][1]) == (7, 2)  # the end token counts
    assert loss.item() == pytest.approx((parts[0][0] + parts[1][0]).item(), rel=1e-5)


def test_a_saved_captioner_loads_by_its_folder(blocks, tmp_path):
    task = on_one_set(RegionCaption, blocks.annotations, blocks.images, max_tokens=3)
    model = load_captioner(None, blocks.encoder, blocks.decoder)
    for part in (model, model.processor, model.tokenizer):
        part.save_pretrained(tmp_path)
    assert predicted(task, lambda: model) == predicted(
        task, partial(load_captioner, str(tmp_path), "", "")
    )
    assert task.pretrained


def test_a_chat_model_is_asked_and_only_its_answer_is_kept(blocks, tmp_path):
    task = on_one_set(
        RegionCaption, blocks.annotations, blocks.images, prompt="a plain", max_tokens=3
    )
    model = load_captioner(str(tiny_chat_model(tmp_path, blocks.decoder)), "", "")
    captions = [p["caption"].split() for p in predicted(task, lambda: model)]
    assert len(captions) == 10 and all(0 < len(words) <= 3 for words in captions)
    _, inputs = task.collate([task.eval_data()[0]])
    assert task.tokenizer.decode(inputs["input_ids"][0]) == "<image> " * 4 + "a plain ?"
    task.train_data()
    with pytest.raises(InputError, match="Only a VisionEncoderDecoderModel is trained"):
        task.build_model(lambda: model)


def test_the_baseline_names_each_mask_in_its_caption(blocks):
    task = GroundedCaption(blocks.images)
    make = partial(DetectAndSegment, blocks.detector, blocks.sam)
    first = predicted(task, partial(make, 0.0))[0]
    assert len(first["phrases"]) == len(first["pred_masks"]) == 6
    assert all(phrase in first["caption"] for phrase in first["phrases"])
    nothing = {"id": "10", "caption": "A photo.", "phrases": [], "pred_masks": []}
    assert predicted(task, partial(make, 1.0))[0] == nothing


def test_a_region_outside_its_photo_is_found_before_a_model_loads(blocks, tmp_path):
    file = instances()
    file["annotations"][-1]["bbox"] = [WIDTH, 0, 5, 5]
    task = RegionCaption(str(write(tmp_path / "truth.json", file)), blocks.images)
    with pytest.raises(InputError, match=r"region 110 lies outside 12\.png, which is 96x64"):
        task.check(task.eval_data())


@pytest.mark.parametrize("task", [Detection, RegionCaption])
def test_training_asks_at_once_for_a_set_to_evaluate_on(blocks, task):
    with pytest.raises(InputError, match=r"Training needs data\.annotations"):
        task(images=blocks.images, train_annotations=blocks.annotations).train_data()


@pytest.mark.parametrize("task", [Detection, RegionCaption])
def test_it_trains_on_the_evaluation_set_only_if_told_to(blocks, task):
    with pytest.raises(InputError, match=r"data\.train_annotations"):
        task(blocks.annotations, blocks.images).train_data()
    assert len(on_one_set(task, blocks.annotations, blocks.images).train_data())


def test_a_folder_that_holds_no_model_is_named(tmp_path):
    with pytest.raises(InputError, match=f"Cannot load {tmp_path}"):
        load_detector(str(tmp_path))
