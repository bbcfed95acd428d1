"""Folders of images, mixtures of many parts, and captions for regions."""

import pytest
from coco.made import write
from PIL import Image

from muster.data import DataError, ImageFolder, Mixture
from muster.data.regions import read_regions
from muster.data.results import read_region_captions


def test_a_folder_of_class_folders_is_named(tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("RGB", (2, 2)).save(tmp_path / "cats" / "1.png")
    with pytest.raises(DataError, match=r"only in folders of its own, such as .*cats"):
        ImageFolder(tmp_path)
    assert len(ImageFolder(tmp_path / "cats")) == 1


def test_a_mixture_has_ten_thousand_parts(tmp_path):
    parts = {f"part{n}": range(3 * n, 3 * n + 3) for n in range(10_000)}
    mixture = Mixture(parts, {name: 1 / (n + 1) for n, name in enumerate(parts)})
    assert [mixture[index] for index in (0, 14_999, -1)] == [0, 14_999, 29_999]


def test_a_subset_of_region_captions_is_matched_by_id(tmp_path):
    boxes = [(2, 1, 0), (1, 2, 0), (3, 2, 9)]  # The ids of regions are those of photos too.
    truth = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 40, "height": 40} for n in (1, 2)],
        "annotations": [
            {"id": id, "image_id": image, "bbox": [x, 0, 5, 5], "caption": f"region {id}"}
            for id, image, x in boxes
        ],
    }
    regions = read_regions(write(tmp_path / "truth.json", truth))
    found = write(tmp_path / "found.json", [{"id": 1, "image_id": 2, "caption": "mine"}])
    assert read_region_captions(found, regions, True) == [{"id": 1, "caption": "mine"}]
    write(found, [{"image_id": 2, "caption": "whose?"}])
    with pytest.raises(DataError, match="several regions each"):
        read_region_captions(found, regions, True)
