"""Reads metrics.jsonl into curves that a browser can draw by the hundred."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from .run import finite

POINTS = 500


def _rows(lines: list[bytes]) -> list[dict[str, Any]]:
    """Leaves out any line that is torn or is no row."""
    rows = []
    for line in lines:
        try:
            rows.append(orjson.loads(line))
        except ValueError:
            with suppress(ValueError):  # Several times slower, but it reads NaN and Infinity.
                rows.append(json.loads(line))
    return [row for row in rows if type(row) is dict and type(row.get("step")) is int]


def _listed(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.6g}") if value == value else None for value in values.tolist()]


def thin(steps: np.ndarray, values: np.ndarray) -> dict[str, list[Any]]:
    """At most POINTS means, each with its lowest and highest value, so that no spike is lost."""
    values = np.where(np.isfinite(values), values, np.nan)
    if len(steps) <= POINTS:
        return {"step": steps.tolist(), "mean": _listed(values)}
    # The first and the last value stand alone: they are the ones that people read off.
    starts = np.append(0, np.linspace(1, len(steps) - 1, POINTS - 1).astype(int))
    ends = np.append(starts[1:], len(steps))
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(np.nan_to_num(values), starts)
        means = sums / np.add.reduceat(~np.isnan(values), starts, dtype=int)
    return {
        "step": steps[(starts + ends - 1) // 2].tolist(),
        "mean": _listed(np.where(np.isfinite(means), means, np.nan)),
        "low": _listed(np.fmin.reduceat(values, starts)),
        "high": _listed(np.fmax.reduceat(values, starts)),
    }


def read_curves(file: Path, rungs: Any = None) -> tuple[dict[str, dict[str, list[Any]]], int]:
    """A curve for each name that has numbers, and how many lines could not be read."""
    lines = list(filter(bytes.strip, file.read_bytes().splitlines())) if file.exists() else []
    rows = _rows(lines)
    torn = len(lines) - len(rows)
    if rungs:  # The file is that of an unbroken run, so it lacks halving's evaluations.
        evaluated = {row["step"] for row in rows if any(key.startswith("eval/") for key in row)}
        for step, metrics in rungs.items():
            if int(step) not in evaluated:
                rows.append({"step": int(step)} | {f"eval/{k}": v for k, v in metrics.items()})
        rows.sort(key=lambda row: row["step"])
    every_step = np.array([row["step"] for row in rows])
    curves = {}
    for name in sorted(set().union(*rows) - {"step"}):
        values = [row[name] for row in rows if name in row]
        steps = every_step if len(values) == len(rows) else every_step[[name in r for r in rows]]
        try:
            numbers = np.fromiter(values, float)
        except (ValueError, TypeError):
            numbers = np.fromiter(map(finite, values), float)
        if np.isfinite(numbers).any():
            curves[name] = thin(steps, numbers)
    return curves, torn
