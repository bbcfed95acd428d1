"""Weights as other trainers save them: finds the state dicts in a file or a Hugging Face folder.

`read_entries` reads them, `translate` applies transformers' own renaming, and `choose` picks the
one that fits a model. None of them is a collective.
"""

import json
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

from torch import Tensor

from muster.engine.parts.nested import walk
from muster.errors import InputError

from . import adapters
from .fitting import Entries, choose
from .pretrained import translate
from .streaming import open_tensors
from .unpickling import StandIn, load_without_code

__all__ = ["choose", "holds_weights", "read_entries", "read_state", "translate"]

log = logging.getLogger(__name__)

# In the order that transformers and diffusers prefer them.
_FOLDER_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    *adapters.FILES,
)
# The ends of the keys under which a module keeps state that is no single tensor.
_MODULE_STATE = ("_extra_state", "_packed_params")


def holds_weights(folder: Path) -> bool:
    """Whether it has a weights file under a name that `save_pretrained` gives."""
    return any((folder / name).exists() for name in _FOLDER_FILES)


def read_entries(path: Path) -> Entries:
    """Every state dict at `path`, by its dotted place in the file ("" for the top)."""
    files = weights_in(path) if path.is_dir() else [path]
    if len(files) > 1:  # Under this name none is the usual entry, so the user must choose.
        found = {f"accelerate.{file.stem}": read_state(file) for file in files}
    else:
        found = dict(_dicts_in(read_state(files[0])))
    entries = {place: _state_of(node) for place, node in found.items() if not _is_module(node)}
    entries = {place: state for place, state in entries.items() if state}

    # Beside a pickled model, a stray tensor such as the last loss is not the weights.
    has_layers = any("." in key or key == "weight" for state in entries.values() for key in state)
    if not has_layers and any(map(_is_module, found.values())):
        raise InputError(
            f"{path} holds a whole pickled model, and loading that would run its code. "
            "If you trust it, load it yourself and call torch.save(model.state_dict(), PATH)."
        )
    if not entries:
        raise InputError(
            f"{path} holds no state dict (tensors by name). "
            "Give a file saved by torch.save(model.state_dict(), PATH)."
        )
    return entries


def read_state(path: Path) -> Any:
    """All that a file holds, or that an index lists. A safetensors file's tensors are deferred."""
    return _read_shards(path) if path.suffix.lower() == ".json" else _read_file(path)


def refuse_distributed_checkpoint(folder: Path) -> None:
    """Raises for one of torch.distributed.checkpoint, whose index is a pickle."""
    for index in [*folder.glob(".metadata"), *sorted(folder.glob("*model*/.metadata"))]:
        raise InputError(
            f"{index.parent} is from torch.distributed.checkpoint, and reading it would run code. "
            "If you trust it, convert it, and name weights.pt: python -m "
            "torch.distributed.checkpoint.format_utils dcp_to_torch "
            f"{shlex.quote(str(index.parent))} weights.pt"
        )


def weights_in(folder: Path) -> list[Path]:
    """Its weights file, and those of the further models that Accelerate has saved."""
    for file in (folder / name for name in _FOLDER_FILES):
        if file.exists():
            return [file, *sorted(folder.glob(f"{file.stem}_[0-9]{file.suffix}"))]
    raise InputError(
        f"{folder} has no model.safetensors, pytorch_model.bin or index of shards. "
        "Name the weights file itself."
    )


def _read_shards(index: Path) -> dict[str, Any]:
    """The tensors that a Hugging Face index lists, each from the shard that it names."""
    try:
        shard_of = json.loads(index.read_bytes())["weight_map"]
        shards = {name: index.parent / name for name in sorted(set(shard_of.values()))}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{index} is damaged, or is no index of shards ({type(error).__name__}: {error}). "
            "Name the model's folder, or download it again."
        ) from None
    if missing := [name for name, shard in shards.items() if not shard.exists()]:
        raise InputError(
            f"{index.parent} lacks {len(missing)} of its {len(shards)} shards, such as "
            f"{missing[0]}. Copy or download the folder again."
        )
    contents = {name: _read_file(shard) for name, shard in shards.items()}
    for key, name in shard_of.items():
        if key not in contents[name]:
            raise InputError(
                f"{shards[name]} lacks {key}, which {index.name} places there. "
                "The files are of different saves: copy or download the folder again."
            )
    return {key: contents[name][key] for key, name in shard_of.items()}


def _read_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a weights file.") from None
    if start.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{path} is a git-lfs pointer, not the weights. Run `git lfs pull` in its repository."
        )
    load = open_tensors if path.suffix.lower() == ".safetensors" else load_without_code
    try:
        return load(path)
    except Exception as error:  # A damaged pickle can raise anything.
        if "TorchScript" in str(error):
            raise InputError(
                f"{path} is a TorchScript program, and loading that would run its code. If you "
                "trust it, call torch.save(torch.jit.load(FILE).state_dict(), PATH)."
            ) from None
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(
            f"{path} is damaged, or was not written by torch.save or safetensors "
            f"({type(error).__name__}: {cause:.120}). Copy or download it again."
        ) from None


def _is_module(node: dict[Any, Any]) -> bool:
    return isinstance(node, StandIn) and "_parameters" in node


def _dicts_in(
    node: Any, place: str = "", parents: tuple[int, ...] = ()
) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Every dict in `node` with its place, but for optimizers and the insides of modules."""
    if id(node) in parents:  # The nodes of a config point back at their parents.
        return
    children: Any = ()
    if isinstance(node, list | tuple):
        children = enumerate(node)
    elif isinstance(node, dict) and "param_groups" not in node:
        yield place, node
        children = () if _is_module(node) else node.items()
    for key, child in children:
        if isinstance(child, dict | list | tuple) and not str(key).endswith(_MODULE_STATE):
            yield from _dicts_in(
                child, f"{place}.{key}" if place else str(key), (*parents, id(node))
            )


def _holds(value: Any, kinds: Any) -> bool:
    """Whether `value` is of those types, or contains something that is."""
    for _, item in walk(value):
        members = item if isinstance(item, dict | set) else ()  # A key may be one too.
        if any(isinstance(one, kinds) for one in (item, *members)):
            return True
    return False


def _state_of(node: dict[Any, Any]) -> dict[str, Any]:
    """Its tensors and the plain values among them, or nothing if it has no tensor."""
    named = {key: value for key, value in node.items() if isinstance(key, str)}
    if not any(isinstance(value, Tensor) for value in named.values()):
        return {}
    state = {}
    for key, value in named.items():
        of_a_module = key.endswith(_MODULE_STATE)
        if isinstance(value, Tensor):
            state[key] = value.detach()
        elif _holds(value, (StandIn, type, FunctionType)):
            if of_a_module:
                log.warning(f"{key} is left out of the weights: building it would run code.")
        elif of_a_module or not _holds(value, Tensor):
            state[key] = value
    return state
