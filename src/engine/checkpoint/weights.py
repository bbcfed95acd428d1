"""A model's weights, from a run, a checkpoint or a file. Its tensors are read only when used."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from muster import dist
from muster.engine.guards.fingerprints import joint_fingerprints, lasting_fingerprints
from muster.engine.lazy.deferred import cut, defer
from muster.engine.parts.layout import Layout
from muster.errors import InputError
from muster.runs.files import RunError, read_json
from muster.runs.folder import RunFolder, published

from . import adapters, foreign
from .broadcasting import broadcast_deferred
from .reading import Checkpoint
from .saving import frozen_source, stored_form
from .streaming import version_of
from .tensorfile import beside, from_bytes
from .upgrade import drop_set_up_flags, first_final_weights

CPU = torch.device("cpu")


@dataclass
class Weights:
    source: str
    version: str  # changes when the file does
    entries: dict[str, dict[str, Any]]  # state dicts by their place in the file; ours is at ""
    task: dict[str, Any] | None = None  # the task's own state
    origin: dict[str, Any] | None = None  # of the task's frozen models
    parameters: dict[str, Any] = field(default_factory=dict)  # to set after the state dict
    attributes: dict[str, Any] = field(default_factory=dict)  # that the state dict lacks
    resized: list[str] = field(default_factory=list)  # buffers that training made or resized
    frozen: dict[str, str | None] = field(default_factory=dict)  # stored once; its fingerprint
    adapter: dict[str, Any] | None = None  # its config, if the file is a peft adapter
    lacks_extra_state: bool = False  # see upgrade.py
    device: torch.device = CPU  # on which the model will run

    def __post_init__(self) -> None:
        drop_set_up_flags(self.attributes)


def read_weights(path: str | Path, verify: bool, layout: Layout) -> Weights:
    """The weights to evaluate. Every rank must call it, but only rank 0 needs to see the disk.

    `verify` compares what a run stored only once with its checkpoint's fingerprints.
    """
    path = Path(path).expanduser()
    checkpoint = dist.broadcast_object(_as_checkpoint(path) if dist.is_main_process() else None)
    if checkpoint:
        _require_whole(checkpoint, checkpoint.joint_damage(layout))
    return _open_together(partial(_open, path, checkpoint), verify, layout)


def read_training_weights(checkpoint: Checkpoint, verify: bool, layout: Layout) -> Weights:
    """The weights from which training goes on. Every rank must call it."""
    return _open_together(partial(_open_checkpoint, checkpoint), verify, layout)


def read_weights_here(path: Path, verify: bool = True) -> Weights:
    """The weights to evaluate, for this process alone."""
    if checkpoint := _as_checkpoint(path):
        _require_whole(checkpoint, checkpoint.damage())
    weights = _open(path, checkpoint)
    if verify:
        _verify_frozen(weights, lasting_fingerprints)
    return weights


def _open_together(open_here: Callable[[], Weights], verify: bool, layout: Layout) -> Weights:
    weights: Any = None
    if dist.is_main_process():
        weights = open_here()
        if verify and not layout.is_sharded:
            _verify_frozen(weights, lasting_fingerprints)
    weights = broadcast_deferred(weights, layout)
    weights.device = layout.device
    if verify and layout.is_sharded:
        _verify_frozen(weights, joint_fingerprints)
    return weights


def _as_checkpoint(path: Path) -> Checkpoint | None:
    is_one = (path / "manifest.json").exists() or (path / "state.json").exists()
    return Checkpoint(path.resolve()) if is_one else None


def _require_whole(checkpoint: Checkpoint, damage: str | None) -> None:
    if damage:
        raise InputError(f"{checkpoint.path} is damaged: {damage}. Name another checkpoint.")


def _open(path: Path, checkpoint: Checkpoint | None) -> Weights:
    if checkpoint:
        weights = _open_checkpoint(checkpoint)
        for averaged in checkpoint.read("averaged", "ema", defer_weights=True).values():
            weights.parameters |= averaged
            state = weights.entries[""]  # A model with other names finds them only here.
            state |= {name: value for name, value in averaged.items() if name in state}
        return weights
    is_run = (path / "result.json").exists()
    if path.is_dir() and (is_run or not foreign.holds_weights(path)):
        foreign.refuse_distributed_checkpoint(path)
        path = _final_weights(RunFolder(path))
    elif path.is_dir():
        files = foreign.weights_in(path)
        path = files[0] if len(files) == 1 else path
    elif not path.exists():  # A run's model.safetensors may have an index in its place.
        path = stored_form(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a run, a checkpoint or a weights file.")
    return _read_file(path)


def _final_weights(run: RunFolder) -> Path:
    """A run that was made longer still has the weights of its earlier end, which do not count."""
    file = stored_form(run.weights)
    if file.exists() and run.result().get("status", "completed") == "completed":
        return file
    saved = published(run)
    remedy = f"Finish the run, or name a checkpoint: {saved[-1]}" if saved else "Name a run."
    raise InputError(f"{run.path} has no final weights (model.safetensors). {remedy}")


def _read_file(path: Path) -> Weights:
    header = _header(path)
    if "muster.state" not in header:
        with dist.long_work(f"opening {path}"):  # An old pickle is read whole, with no progress.
            found = foreign.read_entries(path)
        entries = {
            place: {name: _deferred(value) for name, value in state.items()}
            for place, state in found.items()
        }
        adapter = adapters.read_config(path) if path.name in adapters.FILES else None
        return Weights(
            str(path), _version(path), entries, adapter=adapter, **first_final_weights(header)
        )
    rest = base64.b64decode(header["muster.state"])
    more = beside(path.with_name(path.name.removesuffix(".index.json")))
    if not rest and not more.exists():
        raise InputError(f"{path} needs {more.name} beside it. Copy that file too.")
    further = from_bytes(rest or more.read_bytes())
    state = foreign.read_state(path) | further.pop("others")
    return Weights(str(path), _version(path), {"": state}, **further)


def _deferred(value: Any) -> Any:
    """A pickle's tensors are deferred too, so that other ranks get them one at a time."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
        return value
    layout = torch.contiguous_format
    return defer(
        lambda rows: cut(value, rows).clone(memory_format=layout), value.shape, value.dtype
    )


def _header(path: Path) -> dict[str, str]:
    """Empty for a file of another kind, and for a damaged one, which `foreign` explains."""
    try:
        if path.suffix == ".json":
            return dict(read_json(path).get("metadata") or {})
        return safe_open(path, "numpy").metadata() or {}
    except (SafetensorError, OSError, RunError):
        return {}


def _version(file: Path) -> str:
    return version_of(file.stat())


def _open_checkpoint(checkpoint: Checkpoint) -> Weights:
    """The weights from which training goes on, with those that the run stored only once."""
    parts = "model", "frozen", "fingerprints", "parameters", "attributes", "resized", "loop"
    saved = checkpoint.read(*parts, "origin", defer_weights=True)
    frozen = {name: saved["fingerprints"].get(name) for name in saved["frozen"]}
    state = saved["model"] | _open_frozen(checkpoint, list(frozen))
    return Weights(
        source=str(checkpoint.path),
        version=_version(checkpoint.path / "manifest.json"),
        entries={"": state},
        task=saved["loop"]["task"],
        origin=saved["origin"],
        parameters=saved["parameters"],
        attributes=saved["attributes"],
        resized=saved["resized"],
        frozen=frozen,
    )


def _frozen_file(checkpoint: Path) -> Path:
    return stored_form(frozen_source(RunFolder(checkpoint.parents[1])))


def _open_frozen(checkpoint: Checkpoint, names: list[str]) -> dict[str, Any]:
    if not names:
        return {}
    file = _frozen_file(checkpoint.path)
    stored = _read_file(file).entries[""] if file.exists() else {}
    if missing := [name for name in names if name not in stored]:
        frozen = RunFolder(file.parent).frozen
        raise InputError(
            f"{checkpoint.path} leaves out the frozen {missing[0]}, and {frozen} does not have "
            "it. Keep a checkpoint inside its run, or name another."
        )
    return {name: stored[name] for name in names}


def _verify_frozen(weights: Weights, fingerprint: Callable[..., dict[str, str]]) -> None:
    expected = {name: digest for name, digest in weights.frozen.items() if digest}
    found = fingerprint({name: weights.entries[""][name] for name in expected})
    if changed := [name for name in found if found[name] != expected[name]]:
        raise InputError(
            f"{changed[0]} in {_frozen_file(Path(weights.source))} is not what the run stored: the "
            "file was replaced or damaged. Restore it from a copy of the run."
        )
