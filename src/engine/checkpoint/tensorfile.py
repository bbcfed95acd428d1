"""Nested state as JSON plus safetensors, so that reading it runs no pickle."""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from muster.engine.lazy.deferred import values_of
from muster.engine.parts.nested import walk
from muster.errors import InputError

CONTAINERS = {
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "bytes": bytes,
}
FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}  # of a defaultdict


def is_storable(value: Any) -> bool:
    """Whether it is a tensor that a safetensors file can hold as it is."""
    if not isinstance(value, Tensor):
        return False
    return value.layout == torch.strided and value.dtype != torch.complex128


def encode(value: Any, keep: Callable[[str, Tensor], Any], key: str = "") -> Any:
    """JSON for `value`. Each tensor is replaced by what `keep(its path, it)` returns."""

    def tagged(tag: str, content: Any) -> dict[str, Any]:
        return {f"__{tag}__": encode(content, keep, key)}

    match value:
        case np.generic():
            return encode(value.item(), keep, key)
        case None | str() | int() | float():
            return value
        case Tensor() if is_storable(value) and not value.is_quantized:
            return {"__tensor__": keep(key.removeprefix("/"), value)}
        case Tensor(is_sparse=True):
            sparse = value.detach().coalesce()
            return tagged("sparse", [sparse.indices(), sparse.values(), list(sparse.shape)])
        case Tensor(layout=torch.strided, dtype=torch.complex128):
            return tagged("complex", torch.view_as_real(value.detach().resolve_conj()))
        case np.ndarray() if value.dtype.kind in "biufc":
            return tagged("array", torch.from_numpy(value.copy()))
        case torch.dtype():
            return tagged("dtype", str(value).removeprefix("torch."))
        case Counter():
            return tagged("counter", dict(value))
        case OrderedDict():
            return tagged("ordered", dict(value))
        case defaultdict(default_factory=type() as factory) if factory in FACTORIES.values():
            return tagged("defaulting", [factory.__name__, dict(value)])
        case deque():
            return tagged("deque", [list(value), value.maxlen])
        case dict() if all(map(_is_plain, value)):
            return {name: encode(item, keep, f"{key}/{name}") for name, item in value.items()}
        case dict():
            return tagged("items", [list(pair) for pair in value.items()])
        case list():
            return [encode(item, keep, f"{key}/{index}") for index, item in enumerate(value)]
    for tag, kind in CONTAINERS.items():
        if isinstance(value, kind):
            return tagged(tag, list(value))
    raise InputError(
        f"Cannot save {key.removeprefix('/')}, of type {type(value).__name__}. State may hold "
        "tensors, arrays, numbers, strings, bytes, lists, tuples, sets and dicts."
    )


def require_exact_types(value: Any, owner: str) -> None:
    """Raises for a value that `decode` would give back as its base class, as a named tuple."""
    kinds = dict, Counter, OrderedDict, list, deque, str, int, float, bool, *CONTAINERS.values()
    for _, item in walk(value):
        is_exact = type(item) in kinds or isinstance(item, np.generic)
        if type(item) is defaultdict:
            is_exact = item.default_factory in FACTORIES.values()
        if isinstance(item, kinds) and not is_exact:
            raise InputError(
                f"A {type(item).__name__} in {owner} would not come back from a checkpoint as it "
                "is. Keep a plain dict, list or tuple there."
            )


def _is_plain(name: object) -> bool:
    """Any other key could pass for a tag, or give two tensors one path."""
    return isinstance(name, str) and "/" not in name and not name.startswith("__")


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "__sparse__": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce(),
    "__complex__": torch.view_as_complex,
    "__array__": Tensor.numpy,
    "__dtype__": lambda name: getattr(torch, name),
    "__counter__": Counter,
    "__ordered__": OrderedDict,
    "__defaulting__": lambda parts: defaultdict(FACTORIES[parts[0]], parts[1]),
    "__deque__": lambda parts: deque(*parts),
    "__items__": dict,
    **{f"__{tag}__": kind for tag, kind in CONTAINERS.items()},
}


def decode(value: Any, fetch: Callable[[Any], Tensor]) -> Any:
    """The reverse of `encode`. `fetch` gets what `keep` returned."""
    if isinstance(value, list):
        return [decode(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    if "__tensor__" in value:
        return fetch(value["__tensor__"])
    decoded = {name: decode(item, fetch) for name, item in value.items()}
    for tag in decoded.keys() & _BUILDERS.keys():
        return _BUILDERS[tag](values_of(decoded[tag]))
    return decoded


def to_bytes(value: Any) -> bytes:
    """Nested state as one safetensors file, in which the JSON is a tensor too."""
    tensors: dict[str, Tensor] = {}

    def keep(key: str, tensor: Tensor) -> str:
        tensors[key] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return key

    text = json.dumps(encode({"state": value}, keep)).encode()
    return save(tensors | {"json": torch.frombuffer(bytearray(text), dtype=torch.uint8)})


def from_bytes(content: bytes) -> Any:
    """The reverse of `to_bytes`."""
    tensors = load(content)
    return decode(json.loads(tensors["json"].numpy().tobytes()), tensors.__getitem__)["state"]


def beside(weights: Path) -> Path:
    """The file for a weights file's further state, if that is too large for its header."""
    return weights.with_suffix(".state.safetensors")
