"""Loads weights across peft's wrappers: a plain model's into a base, and a saved adapter's."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from torch import nn

from muster.errors import InputError, require

from .fitting import Entries

CONFIG = "adapter_config.json"
FILES = ("adapter_model.safetensors", "adapter_model.bin")
PREFIX = "base_model.model."
# What peft puts into the names of a model's tensors, and leaves out of an adapter's file.
WRAPPER = re.compile(r"\.(base_layer|modules_to_save|original_module|default)(?=\.|$)")
# What decides an adapter's effect, and does not show in its tensors.
OPTIONS = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern")
REWRITING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")


def peft_model_in(model: nn.Module) -> tuple[str, Any]:
    """Its name, as a prefix of keys, and the model. None if there is none."""
    kind = getattr(sys.modules.get("peft"), "PeftModel", ())
    found = ((name, one) for name, one in model.named_modules() if isinstance(one, kind))
    name, inner = next(found, ("", None))
    return f"{name}." if name else "", inner


def start_of(config: dict[str, Any]) -> str | None:
    """The adapter's initialization, if that is one which changes the base's weights."""
    start = str(config.get("init_lora_weights"))
    return start if start.startswith(REWRITING_STARTS) else None


def options_of(adapted: Any) -> dict[str, Any]:
    return vars(adapted.active_peft_config)


def fit_around_adapters(
    entries: Entries, model: nn.Module, source: str, saved: dict[str, Any] | None
) -> Entries | None:
    """The entries under the names of a model with adapters. None if they need no new names.

    `saved` is the config of the adapter that the entries are, if they are one.
    """
    prefix, adapted = peft_model_in(model)
    own = model.state_dict()
    state = entries.get("", {})
    if adapted is None and any(".lora_A." in name for name in state):
        if any(".lora_A." in name for name in own):  # They were put in without a PeftModel.
            return None
        raise InputError(
            f"{source} has LoRA adapters, and the model has none. Give it the same model.lora. Or "
            "merge them with `muster export RUN DIR`, and start from DIR."
        )
    if adapted is None or all(name in own for name in state):
        return None
    if saved:
        _require_same_options(saved, options_of(adapted), source)

    names: dict[str, list[str]] = {}  # A module that trains whole is there twice.
    for name in own:
        if name.startswith(prefix + PREFIX) and not (saved and ".original_module." in name):
            plain = WRAPPER.sub("", name.removeprefix(prefix + PREFIX))
            for alias in {plain, prefix + plain, PREFIX + plain}:
                names.setdefault(alias, []).append(name)
            names.setdefault(f"{PREFIX}{plain.removesuffix('.weight')}", [name])
    found = {key: names.get(WRAPPER.sub("", key)) for key in state if key not in own}
    if saved and (lost := [key for key, places in found.items() if not places]):
        raise InputError(
            f"{source} has {lost[0]}, for which the model has no adapter. Set model.lora as in "
            f"the {CONFIG} beside it: target_modules={saved.get('target_modules')}"
        )
    renamed = {new: value for key, value in state.items() for new in found.get(key) or [key]}
    moved = [new for places in found.values() for new in places or []]
    if not moved:
        return None
    if not saved and (start := start_of(options_of(adapted))):
        raise InputError(
            f"init_lora_weights={start} has split the weights that {source} would replace. Name "
            "these weights in model.name instead. `muster export RUN DIR` writes a run's."
        )
    if misfits := [name for name in moved if renamed[name].shape != own[name].shape]:
        raise InputError(
            f"In {source}, {misfits[0]} has another shape than in the model. If the model is "
            "quantized, name these weights in model.name. `muster export RUN DIR` writes a run's."
        )
    return entries | {"": renamed}


def _require_same_options(saved: dict[str, Any], own: dict[str, Any], source: str) -> None:
    different = [key for key in OPTIONS if (saved.get(key) or None) != (own.get(key) or None)]
    if start_of(saved) != start_of(own):
        different.append("init_lora_weights")
    if different:
        needed = ", ".join(f"{key}={saved.get(key)}" for key in different)
        raise InputError(
            f"{source} is an adapter with other options than the model's. In model.lora, set "
            f"{needed}. With model.lora=null it is merged into the model instead."
        )


def read_config(file: Path) -> dict[str, Any]:
    """Of the adapter whose weights are in `file`."""
    try:
        return dict(json.loads(file.with_name(CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} needs its {CONFIG} beside it: {error}. Copy both.") from None


def merge(model: nn.Module, source: str) -> None:
    """Adds a saved adapter to the weights of a model that has none."""
    peft = require("peft", "lora")
    pretrained = require("transformers", "hf").PreTrainedModel
    base = next((one for one in model.modules() if isinstance(one, pretrained)), model)
    trains = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    try:
        peft.PeftModel.from_pretrained(base, Path(source).parent).merge_and_unload()
    except (ValueError, RuntimeError, AttributeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{source} does not fit the model: {cause:.300} Name its base in model.name."
        ) from None
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains.get(name, True))
