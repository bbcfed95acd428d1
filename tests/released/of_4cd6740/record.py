"""Writes the stored runs: `python tests/released/of_4cd6740/record.py CHECKOUT_OF_THE_RELEASE`.

They stand for what users have on their disks, so never record them again with newer code.
What is expected of a run is what the release reached without a stop.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

from runs import HERE, RUNS, SWEEP, write_data

RELEASE = Path(sys.argv[1]).resolve()
TASKS = RELEASE / "tests" / "tasks"
EXPECTED = HERE / "expected"
COMMON = "task=toy", "train.keep_checkpoints=1"


def run(script, *overrides, fault="nowhere 0 0", status=0):
    command = [sys.executable, RELEASE / script, "--config-dir", TASKS, *overrides]
    env = os.environ | {"FAULT": fault, "TARS": "tars", "PYTHONPATH": str(RELEASE)}
    env["MUSTER_CACHE"] = "cache"
    assert subprocess.run(command, env=env, start_new_session=True).returncode == status


def keep(name):
    """Copies a folder without its logs, and without this machine's paths and name."""
    kept = shutil.copytree(name, HERE / name, True, shutil.ignore_patterns("logs", ".*"))
    private = {RELEASE: "/muster", Path.cwd(): "/muster", f'"{socket.gethostname()}"': '"node"'}
    for pattern in ("result.json", "provenance.json", "multirun.yaml", "config.yaml", "state.json"):
        for file in kept.rglob(pattern):
            text = file.read_text()
            for old, new in private.items():
                text = text.replace(str(old), new)
            file.write_text(text)
    for file in kept.rglob("manifest.json"):
        manifest = json.loads(file.read_text())
        manifest["checksums"]["state.json"] = zlib.crc32(file.with_name("state.json").read_bytes())
        file.write_text(json.dumps(manifest, indent=2) + "\n")


def record_runs():
    scores = {}
    for name, (ranks, overrides) in RUNS.items():
        launcher = ("dist=local", f"dist.nproc={ranks}") if ranks > 1 else ("dist=single",)
        command = "train.py", *COMMON, *overrides, *launcher
        run(*command, f"hydra.run.dir={name}", fault="loss 4 0 SIGTERM", status=75)
        keep(name)
        run(*command, "hydra.run.dir=unbroken", "train.keep_checkpoints=9")
        shutil.copy("unbroken/model.safetensors", EXPECTED / f"{name}.safetensors")
        scores[name] = json.loads(Path("unbroken/result.json").read_text())["metrics"]
        shutil.rmtree("unbroken")
    (EXPECTED / "metrics.json").write_text(json.dumps(scores) + "\n")


def record_sweep():
    sweep = "train.py", SWEEP[0], *COMMON, SWEEP[1]
    run("train.py", "-m", *COMMON, "optim.lr=0.05", "hydra.sweep.dir=sweep")
    run(*sweep, "hydra.sweep.dir=sweep", fault="loss 4 0 all:SIGTERM", status=75)
    keep("sweep")
    run(*sweep, "hydra.sweep.dir=unbroken")
    for job in range(3):
        shutil.copy(f"unbroken/{job}/model.safetensors", EXPECTED / f"sweep{job}.safetensors")


def record_evaluation():
    evaluation = "evaluate.py", "checkpoint=sweep/0"
    run(*evaluation, "hydra.run.dir=evaluation", fault="predict 2 0 SIGTERM", status=75)
    keep("evaluation")
    run(*evaluation, "hydra.run.dir=scored")
    shutil.copy("scored/predictions.jsonl", EXPECTED)
    # The journal knows the weights by their time, which git does not keep.
    written = {"sweep/0/model.safetensors": os.stat("sweep/0/model.safetensors").st_mtime_ns}
    (HERE / "times.json").write_text(json.dumps(written) + "\n")


if __name__ == "__main__":
    sys.path[:0] = [str(RELEASE), str(TASKS)]
    from toy import write_tars

    EXPECTED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(HERE.parents[1] / "tasks" / "stored.py", scratch)  # The release lacks it.
        os.chdir(scratch)
        write_data(Path(), write_tars)
        record_runs()
        record_sweep()
        record_evaluation()
