"""JSON files, their ids, and messages that point at the record at fault."""

import json
import math
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from muster.errors import InputError

MAX_FILE_BYTES = 2 << 30  # parsed JSON takes about eight times its size in memory

Id = int | str
Record = dict[str, Any]
T = TypeVar("T")


class DataError(InputError):
    """A file that cannot be used. The message names it and the cause."""


def read_json(path: Path) -> Any:
    """A .jsonl file becomes the list of its lines' values."""
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise DataError(
                f"{path} has {size:,} bytes, past the limit of {MAX_FILE_BYTES >> 30} GiB. "
                f"Split it, or raise MAX_FILE_BYTES in {__file__}."
            )
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    if path.suffix.lower() != ".jsonl":
        return parse_json(content, str(path))
    values = []
    for number, line in enumerate(content.removeprefix(BOM_UTF8).splitlines(), 1):
        if line.strip():
            try:
                values.append(parse_line(line))
            except ValueError as error:
                raise DataError(f"{path}, line {number} {error}") from None
    return values


def parse_line(line: bytes) -> Any:
    """The value of a line of JSON Lines. A ValueError's text can follow the line's name."""
    try:
        return json.loads(line.removeprefix(BOM_UTF8).decode())
    except (ValueError, RecursionError) as error:
        if isinstance(error, UnicodeDecodeError):
            cause = f"is not UTF-8 ({error}). Save the file as UTF-8."
        else:
            fault = getattr(error, "msg", error)
            cause = (
                f"is not valid JSON ({fault}: column {getattr(error, 'colno', 1)}). Fix or remove "
                "it: JSON Lines have one whole value a line, in UTF-8, without comments or "
                "trailing commas."
            )
        raise ValueError(cause) from None


def parse_json(content: bytes | bytearray, where: str) -> Any:
    """The value of a whole file, which `where` names."""
    try:
        return json.loads(content)
    except UnicodeDecodeError as error:
        raise DataError(f"{where} is not UTF-8 ({error}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{where} is not valid JSON: {error}. A .jsonl file holds one value a line and any "
            "other file one in all, without comments or trailing commas."
        ) from None


def parse_each(records: Any, parse: Callable[[Record], T], where: str) -> list[T]:
    """Whatever `parse` trips over becomes a message that quotes the record."""
    if not isinstance(records, list):
        raise DataError(f"{where}: expected a list, found {records!r:.80}")
    parsed = []
    try:
        for record in records:
            if not isinstance(record, dict):
                raise TypeError("it is not an object")
            parsed.append(parse(record))
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        number = len(parsed)
        raise DataError(f"{where}, entry {number + 1}: {cause}. {records[number]!r:.200}") from None
    return parsed


def as_id(value: Any) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, int | str):
        raise TypeError(f"an id is a whole number or a string, not {value!r:.40}")
    return value


def as_float(value: Any, name: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise ValueError(f"its {name} holds {value!r:.40}, which is not a finite number")


def numeric_id(id: Any) -> Any:
    return int(id) if isinstance(id, str) and id.strip().isdecimal() else id


class Ids(dict[Any, Any]):
    """Maps 7, "7" or "007" to the spelling that is known, and an unknown id to None."""

    def __init__(self, known: Iterable[Id]) -> None:
        exact = {id: id for id in known}
        super().__init__({numeric_id(id): id for id in exact} | exact)

    def __missing__(self, id: Any) -> Id | None:
        return self.get(numeric_id(id))


def some(items: Iterable[Any], separator: str = ", ", most: int = 20) -> str:
    names = [str(item) for item in items]
    rest = [f"and {len(names) - most:,} more"] if len(names) > most else []
    return separator.join(names[:most] + rest)
