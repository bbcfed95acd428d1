"""`muster status`: what is running, what failed and why, and what won."""

import argparse
import json
from pathlib import Path

from .rows import csv_of_runs, csv_of_settings, format_restarts, format_runs, format_settings, tally
from .run import Run, metric_columns
from .settings import Setting, rank_settings, varied_repeats
from .survey import by_sweep, survey
from .table import format_csv, harmless

METRICS_SHOWN = 3


def format_status(runs: list[Run]) -> str:
    """One table for the single runs and one for each sweep, and one more if it has repeats."""
    tables = []
    for sweep, group in by_sweep(runs).items():
        metrics = metric_columns(group, METRICS_SHOWN)
        title = f"Sweep {sweep}" if sweep else "Runs"
        tables.append(f"{harmless(title)}: {tally(group)}\n{format_runs(group, metrics)}")
        if restarts := format_restarts(group):
            tables.append("\n".join(restarts))
        if repeats := varied_repeats(group):
            tables.append(format_settings(rank_settings(group), repeats, metrics))
    return "\n\n".join(tables)


def all_settings(runs: list[Run]) -> list[Setting]:
    """Each sweep's settings, best first. A single run is a setting of its own."""
    settings = []
    for sweep, group in by_sweep(runs).items():
        settings += rank_settings(group) if sweep else [Setting({}, [run]) for run in group]
    return settings


def format_json(runs: list[Run]) -> str:
    # A swept value may be infinite, which JSON can hold only as text.
    objects = json.loads(json.dumps(list(map(vars, runs)), default=str), parse_constant=str)
    return json.dumps(objects, indent=2)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="muster status", description="Lists runs and sweeps.")
    default = Path("outputs" if Path("outputs").is_dir() else ".")
    parser.add_argument(
        "dir",
        nargs="*",
        type=Path,
        default=[default],
        help=f"runs, sweeps, or folders that hold some (default: {default})",
    )
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print a list with one object a run")
    form("--csv", action="store_true", help="print CSV: one row a setting, with mean, std and n")
    form("--csv-runs", action="store_true", help="print CSV: one row a run")
    args = parser.parse_intermixed_args(argv)

    runs = survey(*args.dir)
    if args.json:
        print(format_json(runs))
    elif args.csv:
        print(format_csv(csv_of_settings(all_settings(runs))), end="")
    elif args.csv_runs:
        print(format_csv(csv_of_runs(runs)), end="")
    else:
        print(format_status(runs) or harmless(f"No runs in {', '.join(map(str, args.dir))}"))
    return 0
