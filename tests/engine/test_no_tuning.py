"""Threads, the sizes of a pass and warm imports, which Muster chooses by itself."""

import json
import os
import sys

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from muster.engine.parts.threads import cgroup_quota
from support import Process, evaluate, local, result, torchrun, train, train_command, weights

THREADED = "task=probe", "task._target_=tuned.Threaded", "train.exact=false", "train.max_steps=3"
HUNGRY = "task=ragged", "task._target_=tuned.Hungry", "train.checkpoint_every=2"
AUTO = "train.micro_batch_size=auto", "eval.batch_size=auto"
CPUS = sorted(os.sched_getaffinity(0))[:2]
two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


def on_cpus(cpus, folder, *overrides, variables=()):
    command = "env", "-u", "OMP_NUM_THREADS", *variables, "taskset", "-c", ",".join(map(str, cpus))
    Process(*command, sys.executable, *train_command(folder, *THREADED, *overrides)).ok()
    return result(folder).get("metrics", {}).get("threads")


@pytest.mark.slow
@two_cpus
def test_the_threads_are_the_cores_that_a_rank_may_use(tmp_path):
    assert on_cpus(CPUS, tmp_path / "all") == 2
    assert on_cpus(CPUS[:1], tmp_path / "bound") == 1
    assert on_cpus(CPUS, tmp_path / "ranks", *local(2)) == 1
    assert on_cpus(CPUS, tmp_path / "omp", variables=["OMP_NUM_THREADS=1"]) == 1
    assert on_cpus(CPUS, tmp_path / "slurm", variables=["SLURM_CPUS_ON_NODE=1"]) == 1
    jobs = "-m", "seed=0,1", "dist=local", "dist.nproc=1", "dist.parallel=2"
    on_cpus(CPUS, tmp_path / "sweep", *jobs)
    assert result(tmp_path / "sweep/1")["metrics"]["threads"] == 1

    assert on_cpus(CPUS, tmp_path / "bound", "train.max_steps=4") == 1  # A run keeps its number.
    on_cpus(CPUS, tmp_path / "workers", "train.workers=2")
    assert weights(tmp_path / "workers") == weights(tmp_path / "all")


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("3:cpu:/x", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, float("inf")),
    ],
)
def test_a_containers_quota(tmp_path, line, files, expected):
    for name, text in (files | {"membership": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_quota(tmp_path, tmp_path / "membership") == expected


@pytest.mark.slow
def test_a_slow_loader_is_named_once_and_a_slow_model_is_not(tmp_path):
    slow = train(tmp_path / "data", *THREADED, "train.max_steps=30", env={"READING": 0.05})
    busy = train(tmp_path / "model", *THREADED, "train.max_steps=30", "task.pause=0.1")
    assert slow.ok().output.count("Try train.workers=") == 1
    assert "train.workers" not in busy.ok().output


def short(rank, fits):
    return {"env": {"SHORT_RANK": rank, "FITS": fits}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (1, AUTO),
        (2, AUTO),
        ("torchrun", AUTO),
        (2, (*AUTO, "train.strategy=fsdp")),
        (2, ("train.micro_batch_tokens=auto", "eval.batch_size=auto")),
    ],
)
def test_after_running_out_of_memory_the_result_is_the_same(tmp_path, ranks, more):
    run = tmp_path / "run"
    judge = train(tmp_path / "judge", "task=ragged")
    if ranks == "torchrun":
        Process(*torchrun(*train_command(run, *HUNGRY, *more)), **short(1, 3)).ok()
    else:
        train(run, *HUNGRY, *more, *local(ranks), **short(ranks - 1, 3)).ok()
    judge.ok()
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("run", "judge")))
    assert result(run)["metrics"] == pytest.approx(result(tmp_path / "judge")["metrics"], 1e-4)

    starts = len(result(run)["starts"])
    assert starts > 1
    train(run, *HUNGRY, *more, "train.max_steps=5", **short(0, 12)).ok()
    assert len(result(run)["starts"]) == starts + 1  # A whole batch of 20 would not have fit.


@pytest.mark.slow
def test_an_evaluation_finds_its_size(tmp_path):
    train(tmp_path / "run", *HUNGRY, **short(0, 99)).ok()
    keys = f"checkpoint={tmp_path}/run", "eval.batch_size=auto"
    evaluate(tmp_path / "e", *keys, **short(0, 6)).ok()
    assert json.loads((tmp_path / "e/limits.json").read_text()) == {"eval.batch_size": 6}
    assert result(tmp_path / "e")["metrics"] == pytest.approx(result(tmp_path / "run")["metrics"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "fits", "words"),
    [
        (AUTO, 0, ("One sample does not fit", "activation_checkpointing", "bf16", "FSDP")),
        ((), 3, ("train.micro_batch_tokens=auto",)),
        (("task._target_=tuned.Unmeasured",), 3, ("train.micro_batch_size=auto",)),
        ((*AUTO, "train.exact=true"), 3, ("auto", "exact")),
    ],
)
def test_what_does_not_fit_names_its_remedy(tmp_path, more, fits, words):
    run = train(tmp_path, *HUNGRY, *more, **short(0, fits)).wait()
    assert run.code and all(word in run.stderr for word in words), run.output


THREAD = "import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=1).start()"


@pytest.mark.slow
@pytest.mark.parametrize(("code", "warm"), [("", 1), (THREAD, 0)])
def test_a_sweeps_next_job_finds_a_harmless_library_imported(tmp_path, code, warm):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/library.py").write_text(code)
    task = "task=probe", "task._target_=tuned.Importing", "task.text=library"
    env = {"PYTHONPATH": tmp_path / "site-packages"}
    train(tmp_path / "sweep", "-m", *task, "seed=0,1", *local(2), env=env, cold=True).ok()
    assert [result(tmp_path / "sweep" / job)["metrics"]["warm"] for job in "01"] == [0, warm]
