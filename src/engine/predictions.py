"""Predictions between `predict` and `score`, and in a run's files: JSON, with arrays as bytes.

Where an array stood, the JSON has `{"$array": "numpy" or "torch", "dtype", "shape", "offset"}`.
"""

import io
import json
import math
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from muster.errors import InputError
from muster.runs.files import replacing
from muster.runs.journal import Encoded

Prediction = dict[str, Any]

FILE = "predictions.jsonl"
ARRAYS_SUFFIX = ".bin"
MARK = "$array"
REFERENCE_KEYS = {MARK, "dtype", "shape", "offset"}


class Encoder:
    """Turns predictions into JSON. Arrays go to the file `arrays`, or without one become lists."""

    def __init__(self, arrays: BinaryIO | None) -> None:
        self.arrays = arrays
        self.encode = json.JSONEncoder(default=self._as_json).encode

    def _as_json(self, value: Any) -> Any:
        if self.arrays is not None and isinstance(value, torch.Tensor) and value.ndim:
            dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
            # A fresh tensor has no odd strides, and as bytes even bfloat16 can pass to numpy.
            content = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
            dtype = str(value.dtype).removeprefix("torch.")
            return self._store("torch", dtype, value, content.view(torch.uint8).numpy())
        is_numeric = type(value) is np.ndarray and value.dtype.kind in "biufc"
        if self.arrays is not None and is_numeric and value.ndim:
            return self._store("numpy", value.dtype.str, value, np.ascontiguousarray(value))
        if isinstance(value, bytes) and value.isascii():  # as the counts of pycocotools' masks
            return value.decode()
        if hasattr(value, "tolist"):
            return value.tolist()
        kind = type(value).__name__
        raise InputError(f"A prediction holds a {kind}. Use JSON values, tensors or arrays.")

    def _store(self, library: str, dtype: str, value: Any, content: np.ndarray) -> dict[str, Any]:
        assert self.arrays is not None
        self.arrays.write(bytes(-self.arrays.tell() % value.itemsize))  # so that it is aligned
        offset = self.arrays.tell()
        self.arrays.write(content.reshape(-1).data)
        return {MARK: library, "dtype": dtype, "shape": list(value.shape), "offset": offset}


class Collector:
    """The predictions of one unit of work, encoded as they come, so that no tensor is held."""

    def __init__(self, keep_arrays: bool) -> None:
        self.arrays = io.BytesIO()
        self.encoder = Encoder(self.arrays if keep_arrays else None)
        self.texts: list[str] = []

    def __len__(self) -> int:
        return len(self.texts)

    def extend(self, predictions: Iterable[Prediction]) -> None:
        self.texts += map(self.encoder.encode, predictions)

    def finish(self) -> Encoded:
        with self.arrays:  # Closing frees the buffer now, and not at some garbage collection.
            return Encoded(f"[{', '.join(self.texts)}]", bytearray(self.arrays.getvalue()))


def decode(unit: Encoded) -> list[Prediction]:
    """Its arrays are views of the unit's bytes, not copies."""
    if MARK not in unit.text:  # A hook would slow down the parsing of every dict.
        return json.loads(unit.text)
    return json.loads(unit.text, object_hook=_array_reader(lambda: unit.arrays))


def _array_reader(content: Callable[[], Any]) -> Callable[[dict[str, Any]], Any]:
    """A hook for `json.loads`. `content` gives the bytes that offsets refer to."""

    def read(value: dict[str, Any]) -> Any:
        if value.keys() != REFERENCE_KEYS:
            return value
        shape = value["shape"]
        count = math.prod(shape)
        if value[MARK] == "numpy":
            return np.frombuffer(content(), value["dtype"], count, value["offset"]).reshape(shape)
        dtype = getattr(torch, value["dtype"])
        if not count:
            return torch.empty(shape, dtype=dtype)
        flat = torch.frombuffer(content(), dtype=dtype, count=count, offset=value["offset"])
        return flat if len(shape) == 1 else flat.view(shape)

    return read


def write_predictions(folder: Path, predictions: list[Prediction], keep_arrays: bool) -> None:
    """Writes predictions.jsonl, and with `keep_arrays` predictions.bin beside it."""
    path = folder / FILE
    with replacing(path) as draft, draft.open("w") as lines:
        if not keep_arrays:
            lines.writelines(_lines(predictions, None))
            return
        path.unlink(missing_ok=True)  # After a kill, old lines must not meet new arrays.
        with replacing(path.with_suffix(ARRAYS_SUFFIX)) as binary, binary.open("wb") as arrays:
            lines.writelines(_lines(predictions, arrays))


def _lines(predictions: list[Prediction], arrays: BinaryIO | None) -> Iterable[str]:
    encoder = Encoder(arrays)
    return (f"{encoder.encode(prediction)}\n" for prediction in predictions)


def read_predictions(path: Path) -> list[Prediction]:
    """Reads JSON Lines, with the arrays that they refer to. A folder stands for its predictions."""
    path = path / FILE if path.is_dir() else path
    binary = path.with_suffix(ARRAYS_SUFFIX)
    read_array = _array_reader(cache(lambda: np.fromfile(binary, np.uint8)))
    try:
        content = path.read_bytes().removeprefix(BOM_UTF8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check predictions=.") from None
    predictions = []
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            predictions.append(json.loads(line.decode(), object_hook=read_array))
        except UnicodeDecodeError as error:
            raise InputError(f"{where} is not UTF-8 ({error}). Save it as UTF-8.") from None
        except json.JSONDecodeError as error:
            raise InputError(
                f"{where} is not JSON: {error}. Give one object a line, in UTF-8."
            ) from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{where} refers to an array that {binary} does not hold ({error}). Keep the two "
                "files together, as the evaluation wrote them."
            ) from None
        if not isinstance(predictions[-1], dict):
            raise InputError(f"{where} is no JSON object. Give one object a line, a sample each.")
    return predictions


def one_for_each(predictions: list[Prediction], samples: int, path: Path) -> list[Prediction]:
    """A file's predictions, in the order of the samples if their ids are the samples' indices."""
    ids = [one.get("id", index) for index, one in enumerate(predictions)]
    twice = [id for id, count in Counter(map(repr, ids)).items() if count > 1]
    counts = f"{path} has {len(predictions):,} predictions for {samples:,} samples"
    if twice:
        raise InputError(f"{counts}, and {len(twice):,} of its ids come twice, such as {twice[0]}.")
    if len(predictions) != samples:
        raise InputError(
            f"{counts}. Give the whole file, with the data and the eval.limit that it was made for."
        )
    if all(type(id) is int for id in ids) and sorted(ids) == list(range(samples)):
        return [one for _, one in sorted(zip(ids, predictions, strict=True))]
    return predictions
