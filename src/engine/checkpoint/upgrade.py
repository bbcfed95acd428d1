"""Brings the checkpoints and weights of earlier releases to the present form."""

import json
from typing import Any

import torch

from .tensorfile import decode

# Flags of transformers' models that were saved without the hooks and layers that they stand for.
SET_UP_FLAGS = ("_output_capturing_hooks_installed", "attention_type")

# What a checkpoint may lack. With these values it goes on as its own release would.
LOOP: dict[str, Any] = {
    "keyed_order": False,  # Every dataset was shuffled in a table, whatever its size.
    "frozen_groups_last": True,  # An optimizer's groups with nothing to train came last.
    "threads": [None, 1],  # on any number of ranks
    "built_options": None,
    "eval_modules": None,
    "positions": None,
    "origin": None,
    "sampler": None,
    "row": None,
    "evaluating": False,
    "overflows": 0,
    "empty_steps": 0,
    "most_empty_steps": 0,
    "bad_samples": [],
    "bad_steps": 0,
    "grad_norms": [],
}
TOP: dict[str, Any] = {
    "fingerprints": {},
    "parameters": {},
    "attributes": {},
    "resized": [],
    "more_optimizers": [],
    "schedulers": [],
    "origin": None,
}


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """The `state` of a state.json, with all that this release writes."""
    return TOP | state | {"loop": LOOP | state["loop"]}


def drop_set_up_flags(attributes: dict[str, dict[str, Any]]) -> None:
    """Takes those flags out of the modules' saved attributes."""
    for values in attributes.values():
        for flag in SET_UP_FLAGS:
            values.pop(flag, None)


def first_final_weights(header: dict[str, str]) -> dict[str, Any]:
    """Fields of `Weights`, if the header is that of the first release's model.safetensors."""
    if "muster.task" not in header:
        return {}
    stored = json.loads(header["muster.task"])
    task = decode(stored, lambda kept: torch.tensor(kept[0], dtype=vars(torch)[kept[1]]))
    return {"task": task, "lacks_extra_state": True}
