"""train.py and evaluate.py as a user runs them, on painted blocks and tiny models."""

import json
from pathlib import Path

import pytest
from coco.made import block, instances, metrics, official, paint, results, write
from PIL import Image

from support import ROOT, Process, evaluate, lines, local, train, weights

USER = Path(__file__).parent / "user"


def data(blocks):
    files = [f"data.{key}={blocks.annotations}" for key in ("annotations", "train_annotations")]
    return *files, f"data.images={blocks.images}"


def captions(file):
    return [{"image_id": a["id"], "caption": a["caption"]} for a in file["annotations"]]


def refused(process, *words):
    process.fails(*words)
    assert process.stderr.count(words[0]) == 1, process.output


@pytest.mark.slow
@pytest.mark.parametrize(("iou_type", "world_size"), [("bbox", 1), ("segm", 2)])
def test_detections_score_the_same_in_every_form(tmp_path, iou_type, world_size):
    file, first = instances(), tmp_path / "first"
    found = results(file, iou_type)
    task = "task=detection", f"task.iou_type={iou_type}", *local(world_size)
    task += (f"data.annotations={write(tmp_path / 'truth.json', file)}",)
    images = f"data.images={paint(file, tmp_path / 'images')}"
    evaluate(first, *task, images, f"predictions={write(tmp_path / 'found.json', found)}").ok()
    assert metrics(first) == pytest.approx(official(file, found, iou_type))
    assert json.loads((first / "coco_results.json").read_text()) == found
    assert len(list((first / "samples").iterdir())) == 5

    evaluate(tmp_path / "again", *task, f"predictions={first / 'predictions.jsonl'}").ok()
    assert metrics(tmp_path / "again") == metrics(first)


@pytest.mark.slow
def test_a_subset_of_captions_must_be_asked_for_and_meteor_alone_needs_java(tmp_path):
    file, run = instances(), tmp_path / "run"
    task = "task=region_caption", f"data.annotations={write(tmp_path / 'truth.json', file)}"
    given = f"predictions={write(tmp_path / 'found.json', captions(file)[:-1])}"
    refused(evaluate(run, *task, given, *local(2)), "no prediction", ": 110", "task.subset=true")

    task += ("task.subset=true",)
    done = evaluate(run, *task, given, env={"PATH": tmp_path}).ok()
    assert "METEOR is left out: it needs Java" in done.stderr
    assert (metrics(run)["METEOR"], metrics(run)["ROUGE_L"]) == (None, 1)
    assert json.loads((run / "coco_results.json").read_text()) == captions(file)[:-1]

    evaluate(tmp_path / "again", *task, "task.meteor=false", f"predictions={run}").ok()
    assert metrics(tmp_path / "again") == metrics(run)


@pytest.fixture
def red_blocks(tmp_path):
    """GLaMM's two files, for the three photos of `instances` that hold a red block."""
    file = instances()
    paint(file, tmp_path / "images")
    masks = [a for a in file["annotations"] if a["category_id"] == 1]
    texts = [a | {"caption": "A red block lies here."} for a in masks]
    images = [i for i in file["images"] if i["id"] in [a["image_id"] for a in masks]]
    write(tmp_path / "masks.json", {"images": images, "annotations": masks})
    write(tmp_path / "captions.json", {"images": images, "annotations": texts})
    return [f"data.{name}={tmp_path / name}.json" for name in ("captions", "masks")]


def glamm(folder, *overrides):
    task = "task=grounded_caption", "task.meteor=false", "model=glamm", f"hydra.run.dir={folder}"
    return Process(ROOT / "evaluate.py", "--config-dir", USER, *task, *overrides)


@pytest.mark.slow
def test_a_users_grounded_model_predicts_alike_on_1_and_2_ranks(tmp_path, red_blocks):
    one, two, images = tmp_path / "one", tmp_path / "two", f"data.images={tmp_path / 'images'}"
    assert "Nothing is scored" in glamm(one, images).ok().stdout
    glamm(two, images, *local(2)).ok()
    assert lines(one / "predictions.jsonl") == lines(two / "predictions.jsonl")
    assert metrics(two) == {}
    assert json.loads((two / "glamm_results" / "8.json").read_text()) == {
        "image_id": "8",
        "caption": "A red block lies here.",
        "phrases": ["red block"],
        "pred_masks": [block(2, 4, 20, 16)],
    }

    # That folder has results for two more photos than the ground truth.
    glamm(tmp_path / "folder", *red_blocks, f"predictions={two / 'glamm_results'}").ok()
    scores = metrics(tmp_path / "folder")
    assert [scores[name] for name in ("AP50", "mIoU", "ROUGE_L")] == pytest.approx([1, 1, 1])
    glamm(tmp_path / "live", *red_blocks, images).ok()
    glamm(tmp_path / "own", *red_blocks, f"predictions={tmp_path / 'live'}").ok()
    assert metrics(tmp_path / "own") == metrics(tmp_path / "live") == scores


@pytest.mark.slow
def test_a_cut_off_photo_is_named_from_a_loader_worker(tmp_path):
    Image.effect_noise((200, 200), 50).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:3000])
    process = glamm(tmp_path / "run", f"data.images={tmp_path}", "eval.workers=1", *local(2))
    refused(process, "cut.jpg", "truncated")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda found: found.append(found[0]), ("duplicate predictions", ": 101")),
        (lambda found: found[0].update(image_id=5), ("ids that the data lacks", ": 5")),
    ],
)
def test_results_that_do_not_fit_the_data_are_refused(tmp_path, change, words):
    found = captions(instances())
    change(found)
    truth, path = write(tmp_path / "truth.json", instances()), write(tmp_path / "found.json", found)
    task = "task=region_caption", f"data.annotations={truth}", f"predictions={path}"
    refused(evaluate(tmp_path / "run", *task), *words)


@pytest.mark.parametrize("command", [evaluate, pytest.param(train, marks=pytest.mark.slow)])
def test_missing_photos_are_listed_before_a_model_loads(tmp_path, command):
    file = instances()
    (paint(file, tmp_path) / "9.png").unlink()
    file["images"][0]["file_name"] = "../secret.png"
    truth = write(tmp_path / "truth.json", file)
    task = "task=detection", f"data.annotations={truth}", f"data.train_annotations={truth}"
    task += f"data.images={tmp_path}", f"model.name={tmp_path}"  # a folder with no model
    refused(command(tmp_path / "run", *task), "9.png: missing", "secret.png: leads outside")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "task", "module"),
    [
        (evaluate, "detection", "transformers"),
        (train, "detection", "scipy"),
        (evaluate, "region_caption", "pycocoevalcap"),
    ],
)
def test_a_missing_extra_is_named_with_its_install_command(tmp_path, blocks, command, task, module):
    (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
    env = {"PYTHONPATH": tmp_path}
    process = command(tmp_path / "run", f"task={task}", *data(blocks), env=env, cold=True)
    refused(process, f"needs {module}", 'pip install -e ".[coco]"')


@pytest.mark.slow
def test_a_detector_is_fine_tuned_on_2_ranks_and_evaluated_on_other_ids(tmp_path, blocks):
    run, scored = tmp_path / "run", tmp_path / "scored"
    task = "task=detection", *data(blocks), f"model.name={blocks.detector}"
    train(run, *task, "train.batch_size=3", "train.epochs=2", *local(2)).ok()
    assert weights(run)["class_labels_classifier.bias"]["shape"] == [4]

    file, ids = instances(), {1: 0, 7: 1, 90: 2}
    for record in file["categories"] + file["annotations"]:
        key = "id" if "name" in record else "category_id"
        record[key] = ids[record[key]]
    other = f"data.annotations={write(tmp_path / 'other.json', file)}"
    assert "red 1 -> 0" in evaluate(scored, f"checkpoint={run}", other).ok().stdout
    assert metrics(scored) == metrics(run)
    found = json.loads((run / "coco_results.json").read_text())
    renumbered = [record | {"category_id": ids[record["category_id"]]} for record in found]
    assert json.loads((scored / "coco_results.json").read_text()) == renumbered != []


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_joined_captioner_learns_the_colours(tmp_path, blocks, world_size):
    run, scored = tmp_path / "run", tmp_path / "scored"
    task = "task=region_caption", *data(blocks), "task.meteor=false", "task.max_tokens=6"
    task += f"model.encoder={blocks.encoder}", f"model.decoder={blocks.decoder}"
    train(run, *task, "optim.lr=1e-2", "train.max_steps=80", *local(world_size)).ok()
    evaluate(scored, f"checkpoint={run}", "eval.batch_size=3", *local(world_size)).ok()
    assert json.loads((scored / "coco_results.json").read_text()) == captions(instances())
    assert metrics(scored) == metrics(run)


@pytest.mark.slow
def test_exact_mode_fine_tunes_a_detector_alike_on_1_and_2_ranks(tmp_path, blocks):
    task = "task=detection", *data(blocks), f"model.name={blocks.detector}", "train.exact=true"
    task += "task.iou_type=segm", f"task.segmenter={blocks.sam}"
    for size in (1, 2):
        train(
            tmp_path / str(size), *task, "train.batch_size=3", "train.epochs=2", *local(size)
        ).ok()
    assert weights(tmp_path / "1") == weights(tmp_path / "2")
    one, two = (json.loads((tmp_path / n / "coco_results.json").read_text()) for n in "12")
    assert one == two and "segmentation" in one[0]
