"""torch.save and torch.load without the usual ways to lose a file or a tensor."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .group import is_main_process

_WRAPPERS = ("module.", "_orig_mod.")


def save_on_all(obj: Any, path: str | os.PathLike[str], **torch_save_options: Any) -> None:
    """Saves on each rank that calls it. Whatever goes wrong, `path` is the old file or the new."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("wb") as file:
            torch.save(obj, file, **torch_save_options)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def save_on_main(obj: Any, path: str | os.PathLike[str], **torch_save_options: Any) -> None:
    """Saves on rank 0. Not a collective: call `barrier` before another rank reads the file."""
    if is_main_process():
        save_on_all(obj, path, **torch_save_options)


def strip_wrappers(state: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the prefixes of DDP and torch.compile, where every key has them."""
    for prefix in _WRAPPERS:
        if state and all(isinstance(key, str) and key.startswith(prefix) for key in state):
            return strip_wrappers({key.removeprefix(prefix): value for key, value in state.items()})
    return state if isinstance(state, dict) else dict(state)


def load_state_dict(path: str | os.PathLike[str], loc: Any = "cpu") -> dict[str, Any]:
    """A saved state dict under the plain model's keys. Runs no code from the file."""
    return strip_wrappers(torch.load(path, map_location=loc, weights_only=True))
