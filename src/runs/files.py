"""Writes that a kill or a full disk cannot leave half done."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from muster.disk import drafting
from muster.errors import InputError


class RunError(InputError):
    """A run folder cannot be used as asked. Shown as one plain message."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure of the disk into a message that names the file."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space" if is_full else "Fix the folder"
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. What was saved earlier stands. "
            f"{remedy}, then run the same command again."
        ) from error


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a path to write. It becomes `path` only once it is whole."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafting(path, path.parent, durable) as draft:
            yield draft


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n", durable)


def read_json(path: Path) -> dict[str, Any]:
    """The file's object; an empty one if there is no such file."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        raise RunError(f"{path} is damaged: {error}") from None
    if not isinstance(value, dict):
        raise RunError(f"{path} is damaged: it holds no JSON object")
    return value


def read_lines(path: Path) -> list[Any]:
    """The values of a JSON Lines file that is appended to, less any line that a kill tore."""
    values = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            values.append(json.loads(line))
        except ValueError:
            continue
    return values
