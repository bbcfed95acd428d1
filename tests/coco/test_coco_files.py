"""A COCO file as exporters write it scores like a clean one, or is refused with the cause."""

import json
import logging
from functools import partial

import numpy as np
import pytest
from coco.made import HEIGHT, WIDTH, block, instances, official, results, scored, write
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as rle_tools

from muster.data import DataError, RegionCaptions
from muster.data.coco import read_coco
from muster.data.files import MAX_FILE_BYTES, read_json
from muster.data.regions import read_regions
from muster.data.shapes import as_rle, check_runs
from muster.tasks.detection import Detection
from muster.tasks.grounded_caption import GroundedCaption
from muster.tasks.region_caption import RegionCaption


def each(part, change):
    def apply(file):
        for record in file[part]:
            record.update(change(record))

    return apply


def without(part, key):
    return lambda file: [record.pop(key) for record in file[part]]


def uncompressed(annotation):
    pixels = rle_tools.decode(block(*annotation["bbox"])).ravel("F")
    edges = [0, *(np.flatnonzero(np.diff(pixels)) + 1), pixels.size]
    return {"segmentation": {"size": [HEIGHT, WIDTH], "counts": np.diff(edges).tolist()}}


def roboflow(file):
    each("categories", lambda c: {"supercategory": "red"})(file)
    file["categories"].insert(0, {"id": 0, "name": "red", "supercategory": "none"})


def string_ids(file):
    each("images", lambda i: {"id": str(i["id"])})(file)
    each("annotations", lambda a: {"image_id": str(a["image_id"])})(file)


def backwards(annotation):
    x, y, w, h = annotation["bbox"]
    return {"bbox": [x + w, y + h, -w, -h]}


FORMS = {
    "ids from 0": each("annotations", lambda a: {"id": a["id"] - 101}),
    "repeated ids": each("annotations", lambda a: {"id": 1}),
    "no ids": without("annotations", "id"),
    "no info": lambda file: file.pop("info"),
    "no iscrowd": without("annotations", "iscrowd"),
    "no area": without("annotations", "area"),
    "area 0": each("annotations", lambda a: {"area": 0}),
    "no bbox": without("annotations", "bbox"),
    "string ids": string_ids,
    "ids of two types": each("annotations", lambda a: {"image_id": f"{a['image_id']:06}"}),
    "float ids": each("annotations", lambda a: {"category_id": float(a["category_id"])}),
    "quoted numbers": each(
        "annotations", lambda a: {"bbox": [*map(str, a["bbox"])], "iscrowd": "0"}
    ),
    "quoted sizes": each("images", lambda i: {"width": str(WIDTH), "height": float(HEIGHT)}),
    "boolean iscrowd": each("annotations", lambda a: {"iscrowd": False, "ignore": 0}),
    "boxes drawn backwards": each("annotations", backwards),
    "flat polygon": each("annotations", lambda a: {"segmentation": a["segmentation"][0]}),
    "points as pairs": each(
        "annotations", lambda a: {"segmentation": np.reshape(a["segmentation"], (4, 2)).tolist()}
    ),
    "stray two-point polygon": each(
        "annotations", lambda a: {"segmentation": [[1, 1, 30, 30], *a["segmentation"]]}
    ),
    "CVAT's uncompressed RLE": each("annotations", uncompressed),
    "Roboflow's parent category": roboflow,
    "an image listed twice": lambda file: file["images"].append(file["images"][0]),
    "images in another order": lambda file: file["images"].reverse(),
    "annotations of a removed image": lambda file: file["annotations"].append(
        file["annotations"][0] | {"image_id": 999}
    ),
}


def score(tmp_path, file, found, **options):
    task = Detection(str(write(tmp_path / "truth.json", file)), **options)
    return scored(task, write(tmp_path / "found.json", found))


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize("form", FORMS)
def test_an_export_scores_like_the_clean_file(tmp_path, form, iou_type):
    file = instances()
    found = results(file, iou_type)
    clean = official(file, found, iou_type)
    assert 0.1 < clean["AP"] < 0.9
    FORMS[form](file)
    assert score(tmp_path, file, found, iou_type=iou_type) == pytest.approx(clean)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_names_beyond_ascii(tmp_path, encoding):
    file = instances(1)
    file["categories"][0]["name"], file["images"][0]["file_name"] = "Bär", "写真\\ü.png"
    path = tmp_path / "truth.json"
    path.write_text(json.dumps(file, ensure_ascii=False), encoding)
    coco = read_coco(path, "bbox")
    assert (coco.categories[1], coco.photos[0].file_name) == ("Bär", "写真/ü.png")


def test_repairs_are_logged_once_and_a_clean_file_not_at_all(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    file = instances()
    read_coco(write(tmp_path / "clean.json", file), "bbox")
    assert not caplog.messages
    FORMS["no area"](file), FORMS["ids from 0"](file)
    task = Detection(str(write(tmp_path / "truth.json", file)))
    task.eval_data(), task.eval_data()
    [message] = [m for m in caplog.messages if "Repaired" in m]
    assert "missing area" in message and "(10)" in message and "repeated or missing (1)" in message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without("annotations", "image_id"), "annotations, entry 1: it has no 'image_id'"),
        (each("annotations", lambda a: {"bbox": [1, 2, 3]}), "four numbers"),
        (each("annotations", lambda a: {"bbox": [1, 2, 3, float("nan")]}), "its bbox holds nan"),
        (each("images", lambda i: {"height": "n/a"}), "its height holds 'n/a'"),
        (each("annotations", lambda a: {"segmentation": []}), "no mask"),
        (each("annotations", lambda a: {"segmentation": [[1, 2, 3, 4, 5, 1e12]]}), "in pixels"),
        (each("annotations", lambda a: {"segmentation": {"size": [64, 96], "counts": []}}), "RLE"),
        (each("annotations", lambda a: {"image_id": "x"}), "No annotation"),
        (each("images", lambda i: {"id": 8}), "8.png has the id 8 too"),
        (each("images", lambda i: {"width": 10**7}), "limit of 1 to 80,000,000 pixels"),
        (each("images", lambda i: {"width": None}), "needs its image's width"),
        (each("categories", lambda c: {"id": 1}), "red has the id 1 too"),
        (lambda file: file.pop("images"), "lists no `images`"),
        (lambda file: file["annotations"].append(None), "entry 11: it is not an object"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(tmp_path, change, cause):
    file = instances()
    change(file)
    with pytest.raises(DataError, match=cause) as refusal:
        read_coco(write(tmp_path / "truth.json", file), "segm")
    assert "truth.json" in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"images": [', "not valid JSON"),
        (b"", "not valid JSON"),
        (b"{}\n{}", "A .jsonl file holds one value a line"),
        (b"[" * 100_000, "not valid JSON"),
        ('{"images": "Bär"}'.encode("cp1252"), "not UTF-8"),
    ],
    ids=["cut off", "empty", "lines", "nested", "cp1252"],
)
def test_text_that_is_no_json(tmp_path, content, cause):
    (tmp_path / "truth.json").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        read_coco(tmp_path / "truth.json", "bbox")


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "truth.json").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(DataError, match="limit of 2 GiB"):
        read_coco(tmp_path / "truth.json", "bbox")


@given(st.lists(st.lists(st.integers(1, 40_000), min_size=1, max_size=9), min_size=1, max_size=4))
def test_runs_must_add_up_to_the_size(masks):
    rles = [as_rle({"size": [1, sum(runs)], "counts": runs}, None) for runs in masks]
    check_runs(rles, "here")
    rles[-1]["size"][1] += 1
    with pytest.raises(DataError, match=f"cover {sum(masks[-1])} pixels"):
        check_runs(rles, "here")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image_id": 999}, r"image ids that the data lacks \(1\): 999"),
        ({"score": None}, "entry 1: its score holds None"),
        ({"score": float("nan")}, "its score holds nan, which is not a finite number"),
        ({"segmentation": {"size": [WIDTH, HEIGHT], "counts": "0"}}, "mask is 64x96"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": "b'34'"}}, "counts.decode"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": "34"}}, "image 8: .* cover 7 pixels"),
    ],
)
def test_a_broken_result_is_refused(tmp_path, change, cause):
    found = results(instances(), "segm")
    found[0] |= change
    with pytest.raises(DataError, match=cause):
        score(tmp_path, instances(), found, iou_type="segm")


def test_detections_inside_a_coco_dict_are_refused_with_the_remedy(tmp_path):
    found = instances() | {"annotations": results(instances())}
    with pytest.raises(DataError, match="Save the list of its `annotations` alone"):
        score(tmp_path, instances(), found)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_json_lines_in_utf_16_are_refused_with_the_remedy(tmp_path, encoding):
    (tmp_path / "found.jsonl").write_text('{"id": 1}\r\n{"id": 2}\r\n', encoding)
    with pytest.raises(DataError, match=r"line 1 .* UTF-8"):
        read_json(tmp_path / "found.jsonl")


def test_no_detections_score_0_and_an_empty_size_range_is_null(tmp_path):
    metrics = score(tmp_path, instances(), [])
    assert (metrics["AP"], metrics["AR100"], metrics["APl"], metrics["ARl"]) == (0, 0, None, None)


def test_images_without_a_result_count_unless_a_subset_is_asked_for(tmp_path):
    found = results(instances(2))
    assert score(tmp_path, instances(), found) == pytest.approx(
        official(instances(), found, "bbox")
    )
    part = official(instances(2), found, "bbox")
    assert score(tmp_path, instances(), found, subset=True) == pytest.approx(part)


def test_an_unknown_category_in_results_is_named(tmp_path, caplog):
    found = results(instances())
    metrics = score(tmp_path, instances(), [*found, found[0] | {"category_id": 55}])
    assert metrics == pytest.approx(official(instances(), found, "bbox"))
    assert "category ids: 55" in caplog.text


def regions(tmp_path, *annotations):
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 40, "height": 30} for n in (1, 2, 3)]
    keys = "id", "image_id", "bbox", "caption"
    records = [dict(zip(keys, values, strict=True)) for values in annotations]
    return write(tmp_path / "regions.json", {"images": images, "annotations": records})


def test_one_region_an_image_takes_the_images_id(tmp_path):
    path = regions(
        tmp_path, (1, 2, [1, 2, 3, 4], "b"), (2, 1, None, "a"), (3, 2, [1.0, 2, 3, 4], "c")
    )
    assert RegionCaptions(path) == [
        (1, "1.jpg", [0, 0, 40, 30], "a"),
        (2, "2.jpg", [1, 2, 4, 6], "b"),
    ]
    assert [region.references for region in read_regions(path)] == [["a"], ["b", "c"]]


def test_two_regions_on_a_photo_take_their_first_annotations_ids(tmp_path):
    one, two = [1, 2, 3, 4], [5, 5, 5, 5]
    path = regions(tmp_path, (7, 1, one, "a"), (0, 1, two, "b"), (5, 1, one, "c"), (9, 3, one, "d"))
    assert [(id, name, caption) for id, name, _, caption in RegionCaptions(path)] == [
        (7, "1.jpg", "a"),
        (0, "1.jpg", "b"),
        (9, "3.jpg", "d"),
    ]


def test_regions_with_one_annotation_id_are_numbered(tmp_path):
    path = regions(tmp_path, (0, 1, [1, 2, 3, 4], "a"), (0, 1, None, "b"))
    assert [item[0] for item in RegionCaptions(path)] == [1, 2]


def test_a_file_without_annotations_has_whole_photos(tmp_path):
    assert RegionCaptions(regions(tmp_path))[2] == (3, "3.jpg", [0, 0, 40, 30], "")


JUNK = [None, True, 0, -1, 0.5, 1e999, 10**30, "", "x", [], [[]], [None], ["x"] * 4, {}, {"a": 1}]


def spoiled(value):
    """Copies of `value` in which one part is junk or is gone. Of a list, the first item."""
    yield from JUNK
    if isinstance(value, dict):
        for key in value:
            yield {k: v for k, v in value.items() if k != key}
            yield from (value | {key: part} for part in spoiled(value[key]))
    elif isinstance(value, list):
        yield from ([part, *value[1:]] for part in spoiled(value[0]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bbox", "segm", "region", "grounded"])
def test_any_one_wrong_value_is_scored_or_plainly_refused(tmp_path, kind):
    file, path = instances(1), str(tmp_path / "truth.json")
    file["annotations"][1] |= uncompressed(file["annotations"][1])
    if kind == "segm":
        file["annotations"].reverse()
    found = results(file, "segm")
    if kind == "region":
        make = partial(RegionCaption, path, meteor=False)
        found = [{"image_id": a["id"], "caption": "a block"} for a in file["annotations"]]
    elif kind == "grounded":
        make = partial(GroundedCaption, None, path, path, meteor=False)
        masks = [record["segmentation"] for record in found]
        found = [{"image_id": 8, "caption": "a block", "phrases": ["a"], "pred_masks": masks}]
    else:
        make, found = partial(Detection, path, iou_type=kind), results(file, kind)

    cases = [(bad, found) for bad in spoiled(file)] + [(file, bad) for bad in spoiled(found)]
    refusals = 0
    for truth, predictions in cases:
        write(tmp_path / "truth.json", truth)
        try:
            values = scored(make(), write(tmp_path / "found.json", predictions)).values()
            assert all(value is None or 0 <= value <= 10 for value in values), (truth, predictions)
        except DataError:
            refusals += 1
    assert 0 < refusals < len(cases)
