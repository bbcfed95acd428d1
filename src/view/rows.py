"""What the tables of runs and of settings hold, for a terminal and for CSV."""

import time
from collections import Counter
from typing import Any

from .run import Run, metric_columns
from .settings import Setting, Spread
from .table import format_table, format_value, harmless, without_empty_columns

NOTE_WIDTH = 160
OWN_COLUMNS = {
    *("job", "run", "folder", "status", "step", "eta", "restarts", "slurm", "updated", "note"),
    *("epoch", "jobs", "finished", "failed"),
}


def duration(seconds: float) -> str:
    """Such as `2m30s`: the two largest units."""
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def tally(runs: list[Run]) -> str:
    counts = Counter(run.status for run in runs)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def short_note(run: Run) -> str:
    return run.note if len(run.note) <= NOTE_WIDTH else run.note[: NOTE_WIDTH - 3] + "..."


def swept_columns(values: dict[str, Any]) -> dict[str, Any]:
    """Renames a swept key, such as `note`, that a table has a column of its own for."""
    return {f"config.{key}" if key in OWN_COLUMNS else key: value for key, value in values.items()}


def as_given(values: dict[str, Any]) -> dict[str, Any]:
    """`swept_columns` for a terminal, where a number would be cut to four digits."""
    columns = swept_columns(values)
    return {
        key: spell(value) if isinstance(value, float) else value for key, value in columns.items()
    }


def spell(value: Any) -> str:
    """A config value with all its digits."""
    return repr(value).removesuffix(".0") if isinstance(value, float) else format_value(value)


def mean_and_std(spread: Spread) -> str:
    if spread.std is None:
        return format_value(spread.mean)
    return f"{format_value(spread.mean)} +/- {format_value(spread.std)}"


def format_runs(runs: list[Run], metrics: list[str]) -> str:
    """One line a run, less the columns that are empty."""
    swept = dict.fromkeys(key for run in runs for key in run.values)
    losses = list(dict.fromkeys(name for run in runs for name in run.losses))[:3]
    rows = [
        {
            **({"job": run.path.name} if run.sweep else {"run": run.path}),
            **as_given(swept | run.values),
            "status": run.status,
            "step": f"{run.step}/{run.max_steps}" if run.max_steps else run.step,
            "epoch": run.epoch,
            "eta": None if run.eta is None else duration(run.eta),
            **{name: run.losses.get(name) for name in losses},
            **{column: run.value(column) for column in metrics},
            "restarts": len(run.restarts) or None,
            "slurm": run.slurm_job,
            "updated": run.updated and f"{duration(time.time() - run.updated)} ago",
            "note": short_note(run) or None,
        }
        for run in runs
    ]
    return format_table(without_empty_columns(rows))


def format_restarts(runs: list[Run]) -> list[str]:
    """A line for each restart, with its cause. Among several runs, only for each one's latest."""
    lines = []
    for run in runs:
        restarts = list(enumerate(zip(run.restarts, run.restart_causes, strict=True), 1))
        name = f"job {run.path.name}" if run.sweep else run.path
        for number, (step, cause) in restarts if len(runs) == 1 else restarts[-1:]:
            why = (cause or "cause unknown").strip().partition("\n")[0][:NOTE_WIDTH]
            lines.append(harmless(f"Restart {number} of {name}, from step {step}: {why}"))
    return lines


def format_settings(settings: list[Setting], repeats: list[str], metrics: list[str]) -> str:
    """A title, and one line a setting."""
    swept = dict.fromkeys(key for setting in settings for key in setting.values)
    rows = []
    for setting in settings:
        row = as_given(swept | setting.values)
        row["finished"] = f"{len(setting.finished)}/{len(setting.runs)}"
        for name in metrics:
            spread = setting.spread(name)
            cell = mean_and_std(spread)
            if 0 < spread.n < len(setting.counted):
                cell += f" (n={spread.n})"
            row[name] = cell
        if setting.note:
            row["note"] = setting.note
        rows.append(row)
    title = f"Settings, with mean +/- standard deviation over {' and '.join(repeats)}:"
    return f"{harmless(title)}\n{format_table(rows)}"


def csv_of_runs(runs: list[Run]) -> list[dict[str, Any]]:
    """One row a run, with every metric."""
    swept = dict.fromkeys(key for run in runs for key in run.values)
    losses = dict.fromkeys(name for run in runs for name in run.losses)
    metrics = metric_columns(runs)
    return [
        {
            "folder": run.path,
            **swept_columns(swept | run.values),
            "status": run.status,
            "step": run.step,
            **{name: run.losses.get(name) for name in losses},
            **{column: run.value(column) for column in metrics},
            "restarts": len(run.restarts),
            "note": run.note,
        }
        for run in runs
    ]


def csv_of_settings(settings: list[Setting]) -> list[dict[str, Any]]:
    """One row a setting, with the mean, standard deviation and count of every metric."""
    swept = dict.fromkeys(key for setting in settings for key in setting.values)
    metrics = metric_columns([run for setting in settings for run in setting.runs])
    rows = []
    for setting in settings:
        first = setting.runs[0]
        row = {
            "folder": first.sweep or first.path,
            **swept_columns(swept | setting.values),
            "jobs": ", ".join(run.path.name for run in setting.runs if run.sweep),
            "finished": len(setting.finished),
            "failed": sum(run.status == "failed" for run in setting.runs),
        }
        for name in metrics:
            for statistic, value in setting.spread(name)._asdict().items():
                row[f"{name} {statistic}"] = value
        row["note"] = setting.note
        rows.append(row)
    return rows
