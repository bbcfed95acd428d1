"""Runs each case five ways beside a plain loop: `make zoo`, or `make zoo ARGS='CASE...'`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TWO_RANKS = "dist=local", "dist.nproc=2"
# What is refused for a true reason, with the words that the message must hold.
REFUSED = {
    # Each rank would find other ranges for its activations.
    "masked:ibert, continued": "updates the buffer ibert.embeddings",
    "masked:ibert, fsdp": "updates the buffer ibert.embeddings",
    # It calls layer.forward(), which passes by FSDP's hooks.
    "masked:squeezebert, fsdp": "FSDP cannot do what the task",
    # Its hooks multiply a sharded gradient by a whole matrix.
    "causal:llama:OSFConfig, fsdp": "FSDP cannot do what the task",
}


def sweep(command, folder, jobs, *overrides, **env):
    """Each job's result, in order. A job that did not start has an empty one."""
    argv = sys.executable, "-m", "muster", command, "--config-dir", HERE, "-m", *overrides
    argv += (f"hydra.sweep.dir={folder}",)
    subprocess.run(argv, env=os.environ | env, cwd=folder.parent, capture_output=True)
    files = [folder / str(number) / "result.json" for number in range(jobs)]
    return [json.loads(file.read_text()) if file.exists() else {} for file in files]


def run_all_ways(cases, top):
    """By way, each case's result. `stopped` is the first half of `continued`."""

    def train(name, *overrides, **env):
        chosen = "task=zoo", f"case={','.join(cases)}"
        return sweep("train", top / name, len(cases), *chosen, *overrides, **env)

    ways = {"unbroken": train("whole"), "stopped": train("cut", STOP="1")}
    ways["continued"] = train("cut", *TWO_RANKS)
    done = [n for n, result in enumerate(ways["unbroken"]) if result.get("status") == "completed"]
    runs = ",".join(f"whole/{n}" for n in done)
    scores = sweep("evaluate", top / "scored", len(done), f"checkpoint={runs}")
    scored = dict(zip(done, scores, strict=True))
    ways["evaluated"] = [scored.get(n, result) for n, result in enumerate(ways["unbroken"])]
    ways["fsdp"] = train("fsdp", *TWO_RANKS, "train.strategy=fsdp")
    ways["recomputed"] = train("again", "train.activation_checkpointing=true")
    return ways


def fault(way, result, before, after):
    """What is wrong with a result, if anything. The errors are the plain loop's."""
    if result.get("status") != ("interrupted" if way == "stopped" else "completed"):
        return f"{result.get('status')}: {' '.join(str(result.get('cause')).split())[:300]}"
    if way == "stopped":
        return ""
    error = result["metrics"]["error"]
    is_right = error is not None and abs(error - after) < 0.01 * abs(before - after) + 1e-5
    return "" if is_right else f"WRONG: {error}, where a plain loop goes from {before} to {after}"


def faults(cases, folder):
    """By case and way, all that is not right."""
    sys.path.insert(0, str(HERE))
    from stock import plain

    ways = run_all_ways(cases, folder)
    found = {}
    for number, case in enumerate(cases):
        errors = plain(case)
        for way, results in ways.items():
            where = f"{case}, {way}"
            text = fault(way, results[number], *errors)
            if text and not (where in REFUSED and REFUSED[where] in text):
                found[where] = text
    return found


if __name__ == "__main__":
    cases = sys.argv[1:] or (HERE / "cases.txt").read_text().split()
    with tempfile.TemporaryDirectory() as folder:
        found = faults(cases, Path(folder))
    for where, text in found.items():
        print(f"{where}: {text}")
    failing = {where.partition(",")[0] for where in found}
    print(f"{len(cases) - len(failing)} of {len(cases)} cases hold")
    sys.exit(bool(found))
