"""Finding and opening photos."""

import logging
import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from PIL import ExifTags, Image, ImageOps

from .files import DataError, Id, Record, some
from .shapes import Size, as_size

log = logging.getLogger(__name__)

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"}


@dataclass
class Photo:
    id: Id
    file_name: str
    size: Size | None = None
    annotations: list[Record] = field(default_factory=list)


class ImageFolder(list[tuple[str, str]]):
    """The `(file name, path)` of each image directly in a folder, sorted by name."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            files = [file for file in Path(path).expanduser().iterdir() if not file.is_dir()]
        except OSError as error:
            raise DataError(f"Cannot list the image folder {path}: {error.strerror}.") from None
        images = (f for f in files if f.suffix.lower() in SUFFIXES and not f.name.startswith("."))
        super().__init__(sorted((file.name, str(file)) for file in images))
        below = Path(path).expanduser().glob("[!.]*/*")
        if not self and (inner := next((f for f in below if f.suffix.lower() in SUFFIXES), None)):
            raise DataError(
                f"{path} has images only in folders of its own, such as {inner.parent}. Name one "
                "of those; or for a folder of classes, use torchvision.datasets.ImageFolder."
            )


def list_photos(folder: str | None) -> list[Photo]:
    """A folder without annotations. A photo's id is its file name less the suffix."""
    if folder is None:
        raise DataError("There is nothing to work on. Set data.images, the annotations or both.")
    photos = [Photo(Path(name).stem, name) for name, _ in ImageFolder(folder)]
    if not photos:
        raise DataError(f"{folder} holds no images ({some(sorted(SUFFIXES))}).")
    ids = Counter(photo.id for photo in photos)
    if twins := [photo.file_name for photo in photos if ids[photo.id] > 1]:
        raise DataError(f"These images in {folder} would share an id; rename them: {some(twins)}")
    return photos


def locate(folder: Path, name: str) -> Path:
    """Exporters write paths from their own machine, so the longest end that exists counts."""
    written = PureWindowsPath(name)  # splits at both kinds of slash
    parts = written.parts[bool(written.anchor) :]
    for start in range(len(parts)):
        end = "/".join(parts[start:])
        for text in (end, unquote(end)):
            for form in (text, *(unicodedata.normalize(f, text) for f in ("NFC", "NFD"))):
                if _stays_inside(form) and os.path.isfile(folder / form):
                    return folder / form
    raise DataError(f"{name}: {'missing' if _stays_inside(name) else 'leads outside the folder'}")


def _stays_inside(name: str) -> bool:
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            as_size(*image.size)
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{path}: {error}") from None


def _check_size(found: Size, stated: Size | None) -> None:
    if stated is not None and found != stated:
        raise ValueError(
            f"it is {found[0]}x{found[1]} after EXIF rotation, "
            f"but its annotations say {stated[0]}x{stated[1]}"
        )


def check_header(path: Path, size: Size | None) -> None:
    with _opened(path) as image:
        # PNG's own getexif decodes the pixels, and a TIFF's size is already the upright one.
        turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        _check_size(image.size[::-1] if turned and image.format != "TIFF" else image.size, size)


def open_image(path: Path, size: Size | None = None) -> Image.Image:
    """In RGB, and upright as a browser or OpenCV shows it."""
    with _opened(path) as file:
        image = ImageOps.exif_transpose(file)
        _check_size(image.size, size)
        if image.mode.startswith("I;16"):  # Pillow would clip it to white
            image = image.convert("I").point(lambda value: value / 257)
        return image.convert("RGB")


@dataclass
class Photos:
    """A dataset of `(photo, pixels)`. Scoring alone needs no folder."""

    photos: Sequence[Photo]
    folder: str | None

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[Photo, Image.Image]:
        photo = self.photos[index]
        return photo, open_image(locate(self._root(), photo.file_name), photo.size)

    def _root(self) -> Path:
        if self.folder is None:
            raise DataError("Set data.images to the folder of the photos.")
        return Path(self.folder).expanduser()

    def check(self) -> None:
        """Lists every photo that is missing, too large or of the wrong size, from headers alone."""
        root = self._root()
        faults = []
        names: dict[Path, str] = {}
        for name, size in dict.fromkeys((photo.file_name, photo.size) for photo in self.photos):
            try:
                check_header(path := locate(root, name), size)
                if names.setdefault(path, name) != name:
                    faults.append(f"{name}: only {path} fits, and that stands for {names[path]}")
            except DataError as error:
                faults.append(str(error))
        if faults:
            listed = some(faults, "\n  ")
            raise DataError(f"{len(faults):,} of the images in {root} cannot be used:\n  {listed}")
        if moved := [f"{name} as {path}" for path, name in names.items() if path != root / name]:
            log.info("Found %d images by the ends of their names: %s", len(moved), moved[0])
