"""JSON files, their ids, and messages that point at the record at fault."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

MAX_FILE_BYTES = 2 << 30  # parsed JSON takes about eight times its size in memory

Id = int | str
Record = dict[str, Any]
T = TypeVar("T")


class DataError(ValueError):
    """A file that cannot be used. The message names it and the cause."""

    plain = True


def read_json(path: Path) -> Any:
    """A .jsonl file becomes the list of its lines' values."""
    where = str(path)
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise DataError(
                f"{path} has {size:,} bytes, past the limit of {MAX_FILE_BYTES >> 30} GiB. "
                f"Split it, or raise MAX_FILE_BYTES in {__file__}."
            )
        if path.suffix.lower() != ".jsonl":
            return json.loads(path.read_bytes())
        values = []
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            where = f"{path}, line {number}"
            values += [json.loads(line)] if line.strip() else []
        return values
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise DataError(f"{where} is not UTF-8 ({error}). Save it as UTF-8.") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise DataError(f"{where} is not valid JSON: {error}") from None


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


def as_number(id: Any) -> Any:
    return int(id) if isinstance(id, str) and id.strip().isdecimal() else id


class Ids(dict[Any, Any]):
    """Maps 7, "7" or "007" to the spelling that is known, and an unknown id to None."""

    def __init__(self, known: Iterable[Id]) -> None:
        exact = {id: id for id in known}
        super().__init__({as_number(id): id for id in exact} | exact)

    def __missing__(self, id: Any) -> Id | None:
        return self.get(as_number(id))


def some(items: Iterable[Any], separator: str = ", ", most: int = 20) -> str:
    names = [str(item) for item in items]
    rest = [f"and {len(names) - most:,} more"] if len(names) > most else []
    return separator.join(names[:most] + rest)
