"""Runs the benchmarks one after another, and writes their table and chart."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from harness import ROOT

FILES = [
    "finetuning",
    "chatting",
    "starting",
    "halving",
    "restarting",
    "saving",
    "stepping",
    "sampling",
    "contrasting",
    "guarding",
    "reading",
    "evaluating",
    "coco_scoring",
    "sharding",
    "viewing",
    "roll_call",
    "gpu",
]
COLUMNS = ["Case", "Peer", "Muster", "The peer", "Ratio (spread)", "Target", "Peak MB", "Note"]
Rows = list[dict[str, Any]]


def met(row: dict[str, Any]) -> bool:
    return row["ratio"] >= row["target"]


def seconds(value: float) -> str:
    return f"{value:.3g} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def table(rows: Rows) -> str:
    lines = [COLUMNS, ["---"] * len(COLUMNS)]
    for row in rows:
        memory = [f"{row[key]:,.0f}" for key in ("muster_mb", "peer_mb") if row[key] is not None]
        target = (
            f"{row['target']:.3g}, {'met' if met(row) else '**missed**'}" if row["target"] else ""
        )
        ratio = f"{row['ratio']:.2f} ({row['low']:.2f} to {row['high']:.2f})"
        times = seconds(row["muster_seconds"]), seconds(row["peer_seconds"])
        lines.append(
            [row["case"], row["peer"], *times, ratio, target, " / ".join(memory), row["note"]]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(rows: Rows, file: Path) -> None:
    rows = rows[::-1]
    figure, axes = plt.subplots(figsize=(10, 1 + 0.45 * len(rows)), layout="constrained")
    places, ratios = range(len(rows)), [row["ratio"] for row in rows]
    colours = ["#2a7ab9" if met(row) else "#d9822b" for row in rows]
    axes.barh(places, [ratio - 1 for ratio in ratios], 0.6, left=1, color=colours)
    axes.hlines(places, [row["low"] for row in rows], [row["high"] for row in rows], "#555", lw=1)
    axes.plot([row["target"] for row in rows], places, "k|", ms=18, mew=2, label="target")
    axes.axvline(1, color="#555", lw=1)
    axes.set_yticks(places, [f"{row['case']}\nbeside {row['peer']}" for row in rows], fontsize=8)
    axes.set_xscale("log")
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50) if tick < 2 * max(ratios)]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel("The peer's time over Muster's. Orange: the target is missed.")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help=f"default: all of {', '.join(FILES)}")
    parser.add_argument("--out", type=Path, default=ROOT / "outputs" / "benchmarks")
    parser.add_argument("--rounds", default="3", help="of each case (default: %(default)s)")
    args = parser.parse_args()
    if unknown := set(args.files) - set(FILES):
        parser.error(f"no such benchmark: {', '.join(unknown)}. Choose from {', '.join(FILES)}")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.files or FILES:
        script = ROOT / "benchmarks" / f"{name}.py"
        options = "--rounds", args.rounds, "--json", args.out / f"{name}.json"
        subprocess.run([sys.executable, script, *options], check=True)
    # Files that were not asked for keep the rows of their last run.
    results = [args.out / f"{name}.json" for name in FILES]
    rows = [row for file in results if file.exists() for row in json.loads(file.read_text())]
    (args.out / "performance.md").write_text(table(rows))
    if with_target := [row for row in rows if row["target"]]:
        chart(with_target, args.out / "performance.png")
    print(f"\n{table(rows)}\nThe results are in {args.out}")


if __name__ == "__main__":
    main()
