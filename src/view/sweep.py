"""The tables at the end of a sweep."""

from muster.runs.sweep import Sweep

from .rows import as_given, format_settings, mean_and_std, short_note, spell, tally
from .run import Run, metric_columns, read
from .settings import Setting, best_first, rank_settings, sweep_jobs, varied_repeats
from .table import counted, format_table, harmless

METRICS_SHOWN = 5


def _format_jobs(runs: list[Run], metrics: list[str]) -> str:
    rows = []
    has_stopped = any(run.status == "stopped" for run in runs)
    for run in runs:
        row = {"job": run.path.name, **as_given(run.values), "status": run.status}
        if has_stopped:
            row["step"] = run.step
        for column in metrics:
            name = column.removeprefix("eval/")
            row[column if name in row or name in metrics else name] = run.value(column)
        if run.note:
            row["note"] = short_note(run)
        rows.append(row)
    return format_table(rows)


def _announce(best: Setting) -> str:
    """The winner in a few words, since a long table of jobs pushes the settings off the screen."""
    values = " ".join(f"{key}={spell(value)}" for key, value in best.values.items())
    objective = str(best.scored[0].objective)
    counts = f"{len(best.scored)} of {counted(len(best.runs), 'run')}"
    result = mean_and_std(best.spread(f"eval/{objective}"))
    return f"Best setting: {values}, {objective} {result} in {counts}"


def sweep_table(sweep: Sweep) -> str:
    """The settings if there are repeats, then this command's jobs, then a count of outcomes."""
    runs = [read(job) for job in sweep_jobs(sweep.path, sweep.asked)]
    metrics = metric_columns(runs, METRICS_SHOWN)
    settings = rank_settings(runs)
    repeats = varied_repeats(runs)

    parts = []
    for key in dict.fromkeys(key for run in runs for key in run.repeats):
        if key != "seed" and key not in repeats:
            parts.append(harmless(f"repeats names {key}, which this sweep does not vary."))
    if repeats:
        parts.append(format_settings(settings, repeats, metrics) + "\n")

    ranked = []
    for setting in settings:
        ranked += sorted(setting.runs, key=lambda run: best_first([run]))
    parts.append(_format_jobs(ranked, metrics))

    summary = f"Sweep {sweep.path}: {tally(runs)}"
    if repeats and settings[0].best:
        summary += f". {_announce(settings[0])}"
    return "\n".join([*parts, harmless(summary)])
