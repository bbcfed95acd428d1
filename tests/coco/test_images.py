import unicodedata

import numpy as np
import pytest
from PIL import ExifTags, Image

from muster.data import DataError, ImageFolder
from muster.data.drawing import draw_panel
from muster.data.images import Photo, Photos, check_header, list_photos, locate, open_image


def save(path, size=(8, 6)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, "red").save(path)
    return path


def test_a_folder_lists_its_images_in_order(tmp_path):
    names = ["a.b.webp", "b.JPG", "c.jpeg", "d.png"]
    for name in reversed(names):
        save(tmp_path / name)
    for junk in (".DS_Store", "notes.txt", "._b.JPG"):
        (tmp_path / junk).write_text("junk")
    (tmp_path / "folder.jpg").mkdir()
    assert ImageFolder(tmp_path) == [(name, str(tmp_path / name)) for name in names]
    assert [photo.id for photo in list_photos(str(tmp_path))] == ["a.b", "b", "c", "d"]
    save(tmp_path / "d.jpg")
    with pytest.raises(DataError, match=r"d\.jpg, d\.png"):
        list_photos(str(tmp_path))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png"), ("LA", "png"), ("I;16", "png")],
)
def test_every_mode_becomes_rgb(tmp_path, mode, suffix):
    grey = Image.new("RGB", (8, 6), (102, 102, 102))
    image = Image.new(mode, (8, 6), 102 * 257) if mode == "I;16" else grey.convert(mode)
    image.save(path := tmp_path / f"grey.{suffix}")
    assert np.array(open_image(path)) == pytest.approx(np.array(grey), abs=1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_rotation_is_applied_and_a_size_mismatch_names_the_file(tmp_path, suffix):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[ExifTags.Base.Orientation] = 6  # the left side is the top
    image.save(path := tmp_path / f"phone.{suffix}", exif=exif)
    check_header(path, (16, 32))
    upright = np.array(open_image(path, (16, 32)))
    assert upright[:12].min() > 200 and upright[20:].max() < 50
    for read in (open_image, check_header):
        with pytest.raises(DataError, match=rf"phone\.{suffix}: it is 16x32 .* say 32x16"):
            read(path, (32, 16))


def test_a_cut_off_file_is_named(tmp_path):
    Image.effect_noise((200, 200), 50).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(DataError, match=r"cut\.jpg: .*truncated"):
        open_image(path)


@pytest.mark.parametrize("side", [9_000, 14_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    (path := tmp_path / "huge.pbm").write_bytes(b"P4 %d %d " % (side, side))
    with pytest.raises(DataError, match=r"huge\.pbm: .*limit"):
        check_header(path, None)


@pytest.mark.parametrize(
    "name",
    [
        "day 1/é.png",
        "day 1\\é.png",
        "./day 1/é.png",
        "images/day 1/é.png",
        "C:\\Users\\me\\day 1\\é.png",
        "..\\..\\media\\upload\\day 1\\é.png",
        "/data/upload/day%201/%C3%A9.png",
        unicodedata.normalize("NFD", "day 1/é.png"),
    ],
)
def test_names_from_another_machine(tmp_path, name):
    path = save(tmp_path / "day 1" / "é.png")
    assert locate(tmp_path, name).samefile(path)


def test_a_name_cannot_lead_outside(tmp_path):
    outside, folder = (
        save(tmp_path / "outside.png"),
        save(tmp_path / "in" / "sub" / "a.png").parent.parent,
    )
    for name in ("../outside.png", "..\\outside.png", "sub/../../outside.png", str(outside)):
        with pytest.raises(DataError, match="leads outside"):
            locate(folder, name)
    with pytest.raises(DataError, match="missing"):
        locate(folder, "%2E%2E/outside.png")


def test_check_lists_every_fault_at_once(tmp_path):
    save(tmp_path / "a.png"), save(tmp_path / "b.png")
    (tmp_path / "text.png").write_text("no image")
    names = ["left/a.png", "right/a.png", "gone.png", "text.png", "lost.png"]
    photos = [*(Photo(name, name) for name in names), Photo(0, "b.png", (9, 9))]
    with pytest.raises(DataError, match="5 of the images") as refusal:
        Photos(photos, str(tmp_path)).check()
    assert all(name in str(refusal.value) for name in [*names, "b.png"])


def test_a_box_is_drawn_where_it_is():
    shapes = [{"label": "猫", "bbox": [80, 40, 40, 20]}, {"label": "", "bbox": [-5, 1e9, -3, 4]}]
    panel = draw_panel(Image.new("RGB", (160, 80)), "a\r\ncaption", shapes)
    assert panel.getpixel((320, 200)) == panel.getpixel((400, 240)) == (255, 90, 90)
    assert panel.getpixel((400, 200)) == (0, 0, 0)
