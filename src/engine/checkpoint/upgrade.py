"""What checkpoints of earlier releases lack. With it they go on as those releases would."""

from typing import Any

LOOP: dict[str, Any] = {
    "keyed_order": False,  # Every dataset was shuffled in a table, whatever its size.
    "frozen_groups_last": True,  # An optimizer's groups with nothing to train came last.
    "built_options": None,
    "eval_modules": None,
    "positions": None,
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
}


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """The `state` of a state.json, with all that this release writes."""
    return TOP | state | {"loop": LOOP | state["loop"]}
