"""The sizes of a pass that are `auto`: where they start, and what they have been cut to."""

import re
from collections.abc import Mapping
from typing import Any

from .files import read_json, write_json
from .folder import RunFolder, flatten
from .reuse import discard_predictions

FILE = "limits.json"
WHOLE = 2**31
STARTS = {"train.micro_batch_tokens": WHOLE, "train.micro_batch_size": None, "eval.batch_size": 64}
# Rank 0 hears of another rank's failure only as text.
SMALLER = "Muster goes on with {key}={size}."
PATTERN = re.compile(SMALLER.format(key=r"(\S+)", size=r"(\d+)"))


def automatic(config: Mapping[str, Any]) -> list[str]:
    """The keys that are `auto`."""
    flat = flatten(config)
    return [key for key in STARTS if flat.get(key) == "auto"]


def remembered(run: RunFolder) -> dict[str, int]:
    return read_json(run.path / FILE)


def remember(run: RunFolder, cause: str) -> None:
    """Keeps the smaller size that a failure names, if it names one."""
    if found := PATTERN.search(cause):
        write_json(run.path / FILE, remembered(run) | {found[1]: int(found[2])})
        if found[1] == "eval.batch_size":  # The finished batches are of the old size.
            discard_predictions(run)
