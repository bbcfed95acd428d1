"""Text and pictures that a task logs, as files in `samples/step_N/`."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from muster.errors import InputError
from muster.runs.files import replacing, write_text
from muster.runs.folder import RunFolder

CHANNELS = (1, 3, 4)
GAP = 2  # white pixels between the pictures of a grid


def save_media(run: RunFolder, step: int, name: str, value: Any) -> Path:
    """Writes text, a Pillow picture, a matplotlib figure, or a tensor or array of pixels."""
    parts = [re.sub(r"^\.|[^\w .+=@-]", "_", part) for part in name.split("/") if part]
    stem = run.path.joinpath("samples", f"step_{step:08d}", *parts or ["_"])
    if isinstance(value, list | tuple) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if isinstance(value, str):
        write_text(path := Path(f"{stem}.txt"), value, durable=False)
        return path
    with replacing(path := Path(f"{stem}.png"), durable=False) as draft:
        if hasattr(value, "savefig"):
            value.savefig(draft, format="png")
        else:
            _as_picture(name, value).save(draft, "PNG")
    return path


def _as_picture(name: str, value: Any) -> Image.Image:
    """Floats run from 0 to 1, and are stretched to that if they do not. A batch makes a grid."""
    if isinstance(value, Image.Image):
        return value if value.mode in ("L", "RGB", "RGBA") else value.convert("RGB")
    shape = tuple(getattr(value, "shape", ()))
    pixels = _as_batch(torch.as_tensor(value).detach().cpu()) if len(shape) in (2, 3, 4) else None
    if pixels is None:
        raise InputError(
            f"step.log got a {type(value).__name__} of shape {shape} for {name}. Give one number, "
            "text, or a picture: from Pillow, or of shape (H, W), (C, H, W) or (N, C, H, W)."
        )
    if pixels.dtype != torch.uint8:
        pixels = pixels.float().nan_to_num(0, 1, 0)
        low = pixels.min().clamp(max=0)
        high = pixels.max().clamp(min=1)
        pixels = (255 * (pixels - low) / (high - low)).round().to(torch.uint8)
    count, height, width, channels = pixels.shape
    across = math.ceil(math.sqrt(count))
    down = math.ceil(count / across)
    grid = pixels.new_full(
        (down * (height + GAP) - GAP, across * (width + GAP) - GAP, channels), 255
    )
    for number, picture in enumerate(pixels):
        top = number // across * (height + GAP)
        left = number % across * (width + GAP)
        grid[top : top + height, left : left + width] = picture
    return Image.fromarray(grid.squeeze(2).numpy())


def _as_batch(pixels: torch.Tensor) -> torch.Tensor | None:
    """Of shape (N, H, W, C); None if it is no picture."""
    if not pixels.numel():
        return None
    if pixels.ndim == 2:
        pixels = pixels[None]
    if pixels.ndim == 3:
        is_one = pixels.shape[0] in CHANNELS or pixels.shape[2] in CHANNELS
        pixels = pixels[None] if is_one else pixels[:, None]
    if pixels.shape[1] in CHANNELS:
        return pixels.permute(0, 2, 3, 1)
    return pixels if pixels.shape[3] in CHANNELS else None
