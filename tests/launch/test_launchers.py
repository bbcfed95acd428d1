"""One job gives one folder and one result, whoever starts its ranks."""

import json
import os
import shutil
import signal
import sys
import time

import pytest
import yaml

from muster.dist import DistError
from muster.launch import DistConfig, Job
from muster.launch.gpus import share_out
from support import (
    ROOT,
    Process,
    free_port,
    lines,
    local,
    need,
    ranks,
    result,
    torchrun,
    train,
    train_command,
    wait_until,
    weights,
)


@pytest.mark.slow
def test_the_default_task_learns_digits(tmp_path):
    run = Process(ROOT / "train.py", cwd=tmp_path).ok()
    (folder,) = (tmp_path / "outputs").iterdir()
    assert result(folder)["status"] == "completed"
    assert result(folder)["metrics"]["accuracy"] >= 0.97
    assert "accuracy 0.9" in run.stdout.splitlines()[-2]
    assert run.stdout.splitlines()[-1] == f"Run folder: {folder}"
    assert yaml.safe_load((folder / "config.yaml").read_text())["optim"]["lr"] == 5e-3
    (start,) = json.loads((folder / "provenance.json").read_text())["starts"]
    assert start["command"] == [str(ROOT / "train.py")]
    assert start["versions"]["torch"].startswith("2.")
    if (ROOT / ".git").exists():
        head = Process("git", "-C", ROOT, "rev-parse", "HEAD").ok().stdout.strip()
        assert start["git"]["commit"] == head


def test_local(tmp_path, alone):
    train(tmp_path, "task=probe", *local(3)).ok()
    assert weights(tmp_path) == weights(alone)
    assert result(tmp_path)["world_size"] == 3
    assert {file.name for file in (tmp_path / "logs").iterdir()} == {
        f"rank{r}.log" for r in range(3)
    }


@pytest.mark.parametrize(
    ("nproc", "at_once", "visible", "expected"),
    [
        (None, 1, None, (4, [None])),
        (None, 2, None, (2, ["0,1", "2,3"])),
        (1, 3, "7,5,GPU-a,2", (1, ["7", "5", "GPU-a"])),
    ],
)
def test_jobs_get_separate_gpus(nproc, at_once, visible, expected):
    cfg = DistConfig("local", 1, False, "auto", nproc)
    assert (
        share_out(cfg, at_once, 4, {"CUDA_VISIBLE_DEVICES": visible} if visible else {}) == expected
    )


@pytest.mark.parametrize(("nproc", "at_once"), [(5, 1), (2, 3), (None, 5)])
def test_more_ranks_than_gpus(nproc, at_once):
    with pytest.raises(DistError, match=r"shows 4 GPU.*dist\.nproc"):
        share_out(DistConfig("local", 1, False, "auto", nproc), at_once, 4, {})


def test_a_job_reaches_its_ranks_unchanged():
    config = {"weights": {0: 1e-5, 1: float("inf")}, "text": ["no", "1e3", "a\n${b}"]}
    job = Job("a:b", config, DistConfig("slurm", 1, False, "auto"), "run", {}, [])
    assert Job.from_json(json.loads(json.dumps(job.to_json()))) == job


@pytest.mark.slow
def test_torchrun(tmp_path, alone):
    run = Process(*torchrun(*train_command(tmp_path, "task=probe"))).ok()
    assert weights(tmp_path) == weights(alone)
    assert result(tmp_path)["world_size"] == 2
    assert run.stdout.count("Run folder") == 1


@pytest.mark.slow
def test_mpirun(tmp_path, alone):
    need(shutil.which("mpirun"), "needs Open MPI")
    mpirun = "mpirun --allow-run-as-root --oversubscribe --host localhost:2 -n 2"
    Process(
        *mpirun.split(), sys.executable, *train_command(tmp_path, "task=probe", "dist=mpi")
    ).ok()
    assert weights(tmp_path) == weights(alone)
    assert result(tmp_path)["world_size"] == 2


def test_ranks_with_the_variables_of_mpich(tmp_path, alone):
    shared = {"PMI_SIZE": 2, "MPI_LOCALNRANKS": 2, "MASTER_PORT": free_port()}
    own = [{"PMI_RANK": rank, "MPI_LOCALRANKID": rank} for rank in range(2)]
    for rank in [train(tmp_path, "task=probe", env=shared | one) for one in own]:
        rank.ok()
    assert weights(tmp_path) == weights(alone)
    assert result(tmp_path)["world_size"] == 2


@pytest.mark.slow
def test_more_ranks_than_the_soft_limit_of_open_files_allows(tmp_path, alone):
    limited = "sh", "-c", 'ulimit -Sn 48 && exec "$@"', "sh", sys.executable
    Process(*limited, *train_command(tmp_path, "task=probe", *local(8))).ok()
    assert weights(tmp_path) == weights(alone)


@pytest.mark.slow
@pytest.mark.parametrize("naming", [[], ["hydra.run.dir=outputs/${now:%H%M%S}"]])
def test_ranks_that_start_apart_share_a_folder(tmp_path, naming):
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = train_command(None, "task=probe", "task.text=${hydra:runtime.output_dir}", *naming)
    first = Process(*command, env=env | {"RANK": 0, "LOCAL_RANK": 0}, cwd=tmp_path)
    time.sleep(2)
    Process(*command, env=env | {"RANK": 1, "LOCAL_RANK": 1}, cwd=tmp_path).ok()
    first.ok()
    (folder,) = (tmp_path / "outputs").iterdir()
    assert (folder / "logs" / "rank1.log").exists()


def test_runs_that_start_together_get_two_folders(tmp_path):
    for run in [train(None, "task=probe", cwd=tmp_path) for _ in range(2)]:
        run.ok()
    assert len(list((tmp_path / "outputs").iterdir())) == 2


def test_ranks_that_differ_in_config_are_named(tmp_path):
    for rank in ranks(
        2, *train_command(tmp_path / "run", "task=probe", "task.text=${oc.env:RANK}")
    ):
        rank.fails("task.text", "rank 0", "rank 1")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "rank", "words"),
    [
        ("kill", 0, "SIGKILL"),
        ("kill", 1, "SIGKILL"),
        ("freeze", 1, "frozen"),
        ("exit", 1, "Exit"),
    ],
)
def test_a_failed_local_job_names_the_rank_and_leaves_nothing(tmp_path, fault, rank, words):
    faults = f"task.fault={fault}", f"task.fault_rank={rank}", "train.workers=1"
    timeout = 10 if fault == "freeze" else 4800
    run = train(tmp_path, "task=probe", *local(2), f"dist.timeout={timeout}", *faults).wait()
    assert run.code == 1
    assert words in run.stderr
    assert result(tmp_path)["status"] == "failed"
    assert f"rank {rank}" in result(tmp_path)["cause"]
    wait_until(lambda: not run.family(), 20)


def slow_run(folder, *overrides):
    run = train(folder, "task=probe", "train.max_steps=10000", "task.pause=0.01", *overrides)
    wait_until(lambda: lines(folder / "metrics.jsonl"))
    return run


@pytest.mark.parametrize("whole_group", [False, True], ids=["kill", "terminal"])
def test_ctrl_c_saves(tmp_path, whole_group):
    run = slow_run(tmp_path, *local(2))
    (os.killpg if whole_group else os.kill)(run.pid, signal.SIGINT)
    assert run.wait().code == 75
    stopped = result(tmp_path)
    assert (stopped["status"], stopped["cause"]) == ("interrupted", "stopped by SIGINT")
    assert (tmp_path / "checkpoints" / f"step_{stopped['step']:08d}").is_dir()
    assert f"resume={tmp_path}" in run.stdout
    assert not run.family()


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_second_ctrl_c_ends_at_once(tmp_path, world_size):
    run = train(tmp_path, "task=probe", "task.pause=1000", "train.workers=1", *local(world_size))
    wait_until(lambda: result(tmp_path).get("max_steps"))
    for _ in range(2):
        time.sleep(0.5)
        os.killpg(run.pid, signal.SIGINT)
    assert run.wait(20).code == 130
    wait_until(lambda: not run.family(), 20)


def test_ranks_do_not_outlive_a_killed_parent(tmp_path):
    run = slow_run(tmp_path, *local(2))
    run.signal(signal.SIGKILL)
    wait_until(lambda: not run.family(), 20)


@pytest.mark.slow
def test_a_second_live_run_is_refused(tmp_path):
    first = slow_run(tmp_path)
    train(tmp_path, "task=probe", "train.max_steps=10000", "task.pause=0.01").fails("in use")
    for rank in ranks(2, *train_command(tmp_path, "task=probe")):
        rank.fails("in use", f"pid {first.pid}")
    assert first.code is None
    assert result(tmp_path)["status"] == "running"


@pytest.mark.slow
def test_print_all(tmp_path):
    (tmp_path / "talk.py").write_text(
        "import logging, probe\n"
        "def network(dropout):\n"
        "    print('said by', probe.dist.get_rank())\n"
        "    logging.getLogger('mine').warning('look out')\n"
        "    return probe.network(dropout)\n"
    )
    command = "task=probe", "model._target_=talk.network", *local(2)
    quiet = train(None, *command, cwd=tmp_path).ok()
    assert "said by 0" in quiet.stdout
    assert "said by 1" not in quiet.output
    assert "[rank 1] look out" in quiet.stderr
    assert "said by 1" in train(None, *command, "dist.print_all=true", cwd=tmp_path).ok().stdout


def test_the_users_modules_are_found_again(tmp_path, alone):
    """The run remembers --config-dir, which evaluate.py is not given here."""
    Process(ROOT / "evaluate.py", f"checkpoint={alone}", f"hydra.run.dir={tmp_path}").ok()
    assert result(tmp_path)["metrics"] == result(alone)["metrics"]
