import json
import os
import random
import shutil

import numpy as np
import pytest
from coco.made import HEIGHT, WIDTH, block, instances, official, scored, write

from muster.data import DataError
from muster.data.grounded import parse_grounded
from muster.metrics.captions import caption_metrics
from muster.metrics.grounding import mask_ious, matched_iou, matches
from muster.metrics.ptb import tokenize
from muster.tasks import grounded_caption
from muster.tasks.detection import Detection
from muster.tasks.grounded_caption import GroundedCaption
from muster.tasks.region_caption import RegionCaption
from support import need


@pytest.mark.parametrize("seed", range(45))
def test_detection_equals_pycocotools(tmp_path, seed):
    """Coarse grids make ties of score and IoU, and values right on a threshold or a size bound."""
    rng = random.Random(seed)
    iou_type, unit = ("bbox", 16) if seed % 3 == 0 else ("segm", 8)

    def thing():
        box = [unit * rng.randint(*span) for span in ((0, 1), (0, 1), (1, 7), (2, 6))]
        shape = {"bbox": box, "segmentation": block(*box)}
        return {"image_id": rng.choice([8, 8, 9, 11]), "category_id": rng.choice([1, 1, 7])} | shape

    file = instances(4)
    file["annotations"] = [
        thing()
        | {
            "id": n + 1,
            "iscrowd": int(rng.random() < 0.2),
            "area": rng.choice([9, 32, 50, 96, 99]) ** 2,
        }
        for n in range(rng.randint(1, 25))
    ]
    found = [thing() | {"score": rng.randint(0, 5) / 5} for _ in range(rng.choice([1, 20, 400]))]
    if seed % 2:
        for record in found:
            del record["bbox"]
    task = Detection(str(write(tmp_path / "truth.json", file)), iou_type=iou_type)
    ours = scored(task, write(tmp_path / "found.json", found))
    assert ours == pytest.approx(official(file, found, iou_type), abs=1e-12)


SENTENCES = [
    "A man's dog doesn't like the cats' bowl; he cannot eat, it's \u201cempty\u201d...",
    "Main St. at 5th Ave. in the U.S. (near Dr. Oz's No. 5), etc.",
    "It costs $5.50, or 20% of 1,000 at 10:30am -- wow!!",
    "A black-and-white b/w photo w/ M&M's, a 3.5-inch disk & 1 1/2 cakes",
    "They're gonna rock 'n' roll at five o'clock in the '50s café",
    "dog.cat dog,cat plan B. The end [sic] {x} <b> :)",
    "",
]


def test_the_tokenizer_needs_no_java():
    assert (
        tokenize(SENTENCES[0])
        == "a man 's dog does n't like the cats bowl he can not eat it 's empty"
    )
    assert tokenize("A\r\nsign (red).\tOK\u2028?") == "a sign -lrb- red -rrb- ok"


def test_the_tokenizer_equals_stanfords(monkeypatch):
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    need(shutil.which("java"), "Stanford's tokenizer needs Java")
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Dfile.encoding=UTF-8")
    theirs = PTBTokenizer().tokenize({0: [{"caption": text} for text in SENTENCES]})
    assert [tokenize(text) for text in SENTENCES] == theirs[0]


def test_captions_keep_their_ids_past_a_carriage_return():
    texts = ["a red\rblock on a table", "two dogs run along the beach", "the sky is very blue"]
    metrics = caption_metrics(texts, [[text.replace("\r", " ")] for text in texts], meteor=False)
    assert [metrics[name] for name in ("Bleu_4", "ROUGE_L", "CIDEr")] == pytest.approx([1, 1, 10])


def test_empty_captions_score_0_and_no_references_null():
    assert caption_metrics(["", "."], [["a cat"], ["a dog"]], meteor=False)["CIDEr"] == 0
    assert set(caption_metrics(["a", "b"], [[], ["."]]).values()) == {None}


@pytest.mark.parametrize("java", [None, "#!/bin/sh\necho no runtime >&2\nexit 1"])
def test_without_a_working_java_only_meteor_is_left_out(tmp_path, monkeypatch, caplog, java):
    if java:
        (tmp_path / "java").write_text(java)
        os.chmod(tmp_path / "java", 0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    metrics = caption_metrics(["a cat"], [["a cat"]])
    assert metrics["METEOR"] is None and metrics["ROUGE_L"] == 1
    assert "METEOR is left out" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda found: found.pop(3), r"no prediction for these ids \(1\): 104\. .*task\.subset"),
        (lambda found: found.append({**found[0], "image_id": "101"}), r"duplicate .*: 101"),
        (lambda found: found[0].update(image_id=8), r"ids that the data lacks \(1\): 8"),
        (lambda found: found[1].update(caption=None), "entry 2: its caption is not a string.*102"),
        (lambda found: found[1].pop("caption"), "it has no 'caption'.*102"),
    ],
)
def test_caption_results_must_match_the_regions(tmp_path, change, cause):
    file = instances()
    found = [{"image_id": a["id"], "caption": a["caption"]} for a in file["annotations"]]
    change(found)
    task = RegionCaption(str(write(tmp_path / "truth.json", file)), meteor=False)
    with pytest.raises(DataError, match=cause):
        scored(task, write(tmp_path / "found.json", found))


def test_a_subset_of_captions(tmp_path):
    task = RegionCaption(
        str(write(tmp_path / "truth.json", instances())), meteor=False, subset=True
    )
    found = [{"id": 1, "image_id": 102, "caption": "A plain green block."}]
    assert scored(task, write(tmp_path / "found.json", found))["ROUGE_L"] == 1


def test_glamms_raw_output():
    raw = "<p>no</p> ASSISTANT: '<p> A  man </p> [SEG] feeds <p>two do\ngs</p> [SEG] .'</s>"
    assert parse_grounded(raw) == ("A man feeds two dogs .", ["A man", "two dogs"])


def same(a, b):
    return float(a == b)


def test_miou_pairs_greedily_and_ignores_what_is_left():
    assert matched_iou(np.array([[0.9, 0.8], [0.7, 0.1], [0, 0]])) == pytest.approx(0.5)
    assert matched_iou(np.array([[1.0]] + [[0]] * 9)) == 1
    assert matched_iou(np.zeros((2, 0))) == 0


def test_recall_stops_at_the_first_unlike_pair():
    arguments = np.diag([0.9, 0.8, 0.7, 0.4]), [*"abcd"], [*"axcd"], same
    assert (matches(*arguments, stop=True), matches(*arguments, stop=False)) == (1, 2)


def test_a_mask_without_a_phrase_costs_the_image_its_matches_only_if_it_is_picked():
    assert matches(np.diag([0.9, 0.8]), [*"ab"], ["a"], same, stop=True) == 0
    assert matches(np.diag([0.9, 0.4]), [*"ab"], ["a"], same, stop=True) == 1
    assert matches(np.diag([0.9, 0.8]), [*"ab"], ["a"], same, stop=False) == 1


def test_two_empty_masks_zero_miou_but_count_for_recall():
    masks = [block(0, 0, 9, 9), block(0, 0, 0, 0)]
    ious = mask_ious(masks, masks)
    assert matched_iou(ious) == 0
    assert matches(ious, [*"ab"], [*"ab"], same, stop=True) == 2


@pytest.fixture
def grounded(tmp_path, monkeypatch):
    """Two images, each with one mask that is predicted exactly."""
    monkeypatch.setattr(grounded_caption, "phrase_similarity", lambda name: same)
    images = [{"id": id, "width": WIDTH, "height": HEIGHT} for id in ("sa_1", "sa_2")]
    mask, captions, masks = block(5, 5, 20, 20), [], []
    for n, image in enumerate(images):
        common = {"id": n + 1, "image_id": image["id"], "caption": "A red block."}
        captions.append(common | {"labels": ["a block"]})
        masks.append(common | {"category_id": 1, "segmentation": mask})
        result = common | {"phrases": ["a block"], "pred_masks": [mask]}
        write(tmp_path / "found" / f"{image['id']}.json", {"outer": result} if n else result)
    write(tmp_path / "captions.json", {"images": images, "annotations": captions})
    write(tmp_path / "masks.json", {"images": images, "annotations": masks})
    return GroundedCaption(
        None, str(tmp_path / "captions.json"), str(tmp_path / "masks.json"), meteor=False
    )


def test_a_glamm_folder_may_hold_extra_files_but_lack_none(tmp_path, grounded):
    (tmp_path / "found" / "other.json").write_text("never read")
    metrics = scored(grounded, tmp_path / "found")
    assert [metrics[name] for name in ("AP50", "mIoU", "recall", "ROUGE_L")] == [1, 1, 1, 1]
    (tmp_path / "found" / "sa_2.json").unlink()
    with pytest.raises(DataError, match=r"no prediction .*: sa_2"):
        scored(grounded, tmp_path / "found")
    grounded.subset = True
    assert scored(grounded, tmp_path / "found")["recall"] == 1


def test_raw_output_and_no_masks_at_all(tmp_path, grounded):
    raw = {"caption": "<p>A red block</p> [SEG] .", "pred_masks": []}
    path = write(tmp_path / "raw.json", [raw | {"image_id": id} for id in ("sa_1", "sa_2")])
    metrics = scored(grounded, path)
    assert [metrics[name] for name in ("AP50", "mIoU", "recall", "ROUGE_L")] == [0, 0, 0, 1]


def test_ap50_keeps_the_quirk_of_id_0_beside_the_repaired_value(tmp_path, grounded):
    file = json.loads((tmp_path / "masks.json").read_text())
    file["annotations"][0]["id"] = 0
    write(tmp_path / "masks.json", file)
    metrics = scored(grounded, tmp_path / "found")
    assert (metrics["AP50"], metrics["AP50_repaired"]) == pytest.approx((0.5 * 51 / 101, 1))
