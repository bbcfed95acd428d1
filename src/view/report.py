"""`muster report`: one HTML file that needs no server and no network. report.js draws it."""

import argparse
import json
import math
import os
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from muster.errors import require
from muster.runs.files import RunError, write_text
from muster.runs.folder import RunFolder, flatten
from muster.runs.sweep import differing

from .rows import duration, tally
from .run import DAMAGE, Run, metric_names, name_sample, read_skips
from .samples import read_samples, sample_folders
from .settings import rank_settings, repeat_keys, telling_keys, varied_repeats
from .survey import by_sweep, find, survey
from .table import harmless

SCRIPTS = "page", "results", "summary", "tables", "charts", "curves", "samples", "report"
SAMPLE_BYTES_IN_ALL = 20_000_000
SAMPLE_BYTES_A_RUN = 6_000_000
SKIPS_A_RUN = 200

Details = dict[str, Any]


def _for_page(value: Any) -> Any:
    """A number stays one if JavaScript can hold it. Anything else becomes text."""
    limit = {int: 2**53, float: math.inf}.get(type(value))
    if value is None or (limit and abs(value) < limit):
        return value
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _skips(run: Run) -> list[dict[str, Any]]:
    """The first lines of skipped.jsonl. The run has the full counts."""
    if not run.skipped_steps and not run.skipped_samples:
        return []
    return [
        {
            "step": skip["step"],
            "what": f"skipped sample {name_sample(skip)}" if "sample" in skip else "skipped step",
            "cause": _for_page(skip.get("cause")),
        }
        for skip in read_skips(run.path)[:SKIPS_A_RUN]
    ]


def _details(run: Run, sample_bytes: int) -> Details:
    """The costly part of a run. A file that cannot be read is named, and the rest is shown."""
    from .curves import read_curves  # It needs the report extra.

    folder = RunFolder(run.path)
    details: Details = {"config": {}, "curves": {}, "unread": [], "skips": _skips(run)}
    try:
        details["config"] = flatten(folder.config())
    except DAMAGE:
        details["unread"].append("config.yaml cannot be read")
    try:
        rungs = None if run.status == "damaged" else folder.result().get("rungs")
        details["curves"], torn = read_curves(folder.metrics, rungs)
        if torn:
            details["unread"].append(f"{torn} of the lines in metrics.jsonl cannot be read")
    except DAMAGE:
        details["unread"].append("metrics.jsonl cannot be read")
    details["samples"], details["sample_count"] = read_samples(run.path, sample_bytes)
    return details


def _read_details(runs: list[Run]) -> dict[Path, Details]:
    illustrated = sum(bool(sample_folders(run.path)) for run in runs)
    sample_bytes = min(SAMPLE_BYTES_A_RUN, SAMPLE_BYTES_IN_ALL // max(1, illustrated))
    with ProcessPoolExecutor(min(len(runs), os.cpu_count() or 1, 8)) as pool:
        details = pool.map(partial(_details, sample_bytes=sample_bytes), runs)
        return {run.path: detail for run, detail in zip(runs, details, strict=True)}


def _group_single_runs(runs: list[Run], details: dict[Path, Details]) -> dict[str, list[Run]]:
    """Runs of one command and task can be compared, as if their differences had been swept."""
    kinds = defaultdict(list)
    for run in runs:
        task = str(details[run.path]["config"].get("task._target_", ""))
        kinds[run.command, task, run.objective, run.mode].append(run)

    groups: dict[str, list[Run]] = {}
    for (command, task, *_), group in kinds.items():
        configs = [details[run.path]["config"] for run in group]
        keys = telling_keys(list(filter(None, configs)))
        for run, config in zip(group, configs, strict=True):
            run.values = {key: config[key] for key in keys if key in config}
            run.repeats = repeat_keys(config)
        name = "Evaluations" if command == "evaluate" else "Single runs"
        if task:
            name += f" of {task.rpartition('.')[2]}"
        if name in groups:
            name += f" ({len(groups) + 1})"
        groups[name] = group
    return groups


def _describe_group(name: str, runs: list[Run], numbers: dict[Path, int]) -> dict[str, Any]:
    """What the page needs to compare these runs. It takes the means, which follow its filter."""
    settings = rank_settings(runs)
    return {
        "name": name,
        "tally": tally(runs),
        "keys": list(dict.fromkeys(key for setting in settings for key in setting.values)),
        "repeats": varied_repeats(runs),
        "settings": sorted([numbers[run.path] for run in setting.runs] for setting in settings),
    }


def _describe_run(run: Run, name: str, details: Details, keys: set[str]) -> dict[str, Any]:
    """What the page needs of a run. `keys` are the config keys that differ between the runs."""
    run.best = False  # The page decides that, among the runs that it shows.
    # The page may be mailed, so text that all runs share, such as a path, stays out of it.
    config = {
        key: value
        for key, value in details["config"].items()
        if key in keys or isinstance(value, int | float)
    }
    config |= run.values
    described = vars(run) | details
    described |= {
        "name": name,
        "config": {key: _for_page(value) for key, value in config.items()},
        "eta_text": None if run.eta is None else duration(run.eta),
        "note": "; ".join(filter(None, [run.note, *details["unread"]])),
        "straggler": run.straggler,
    }
    for unused in ("path", "sweep", "values", "repeats", "best"):
        del described[unused]
    return described


def gather(*roots: Path) -> dict[str, Any]:
    """Everything that the page shows."""
    roots = tuple(Path(os.path.abspath(root)) for root in roots)
    for root in roots:
        if not find(root):
            raise RunError(f"No runs in {root}. Name a run, a sweep, or a folder that holds some.")
    runs = survey(*roots)
    details = _read_details(runs)
    common = Path(os.path.commonpath(roots))

    def name(path: Path) -> str:
        return common.name if path == common else str(path.relative_to(common))

    sweeps = by_sweep(runs)
    singles = sweeps.pop(None, [])
    groups = {f"Sweep {name(sweep)}": jobs for sweep, jobs in sweeps.items() if sweep}
    groups |= _group_single_runs(singles, details)
    keys = set(differing([one["config"] for one in details.values() if one["config"]]))
    numbers = {run.path: number for number, run in enumerate(runs)}
    return {
        "title": ", ".join(dict.fromkeys(map(name, roots))),
        "tally": tally(runs),
        "time": time.strftime("%Y-%m-%d %H:%M %Z"),
        "metrics": metric_names(runs),
        "sweeps": len(sweeps),
        "groups": [_describe_group(title, group, numbers) for title, group in groups.items()],
        "runs": [_describe_run(run, name(run.path), details[run.path], keys) for run in runs],
    }


def write_report(roots: list[Path], output: Path) -> None:
    require("orjson", "report")
    plotly = require("plotly.offline", "report").get_plotlyjs()

    def source(name: str) -> str:
        return files("muster.view").joinpath(name).read_text(encoding="utf-8")

    data = json.dumps(gather(*roots), separators=(",", ":"), allow_nan=False)
    html = Template(source("report.html")).substitute(
        style=source("report.css"),
        plotly=plotly,
        # With no "<" in it, no text of a user's can end the element that holds it.
        data=data.replace("<", "\\u003c"),
        script="\n".join(source(f"{name}.js") for name in SCRIPTS),
    )
    write_text(output, html, durable=False)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="muster report", description="Writes report.html into the first folder."
    )
    parser.add_argument("dir", nargs="+", type=Path, help="runs, sweeps, or folders that hold some")
    parser.add_argument("-o", "--output", type=Path, help="write this file instead")
    args = parser.parse_intermixed_args(argv)
    output = args.output or args.dir[0] / "report.html"
    write_report(args.dir, output)
    print(harmless(str(output)))
    return 0
