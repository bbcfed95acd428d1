"""A sweep is as safe as a single run."""

import json
import signal

import pytest
import yaml

from muster.runs.reuse import Defaults
from muster.runs.sweep import Sweep
from support import (
    Process,
    evaluate,
    free_port,
    lines,
    local,
    ranks,
    result,
    torchrun,
    train,
    train_command,
    wait_until,
    weights,
)

PROBE = "-m", "task=probe"


def statuses(folder):
    jobs = json.loads((folder / "sweep.json").read_text())["jobs"]
    return [result(folder / job["folder"]).get("status") for job in jobs]


def table(run):
    """The closing table's rows, as lists of words."""
    rows = [line.split() for line in run.stdout.rpartition("\njob ")[2].splitlines()]
    return rows[1:-1]


@pytest.mark.slow
@pytest.mark.parametrize("dist", [local(1), local(2), (*local(2), "dist.parallel=2")])
def test_failures_stop_no_other_job(tmp_path, alone, dist):
    rank = f"task.fault_rank={len(dist) > 1:d}"
    run = train(tmp_path, *PROBE, "task.fault=raise,null,kill", "optim.lr=0.01,0.05", rank, *dist)
    assert run.wait().code == 1
    assert statuses(tmp_path) == ["failed"] * 2 + ["completed"] * 2 + ["failed"] * 2
    assert weights(tmp_path / "3") == weights(alone)
    rows = table(run)
    assert rows[0][:4] == ["3", "-", "0.05", "completed"]
    assert [row[0] for row in rows] == ["3", "2", "0", "1", "4", "5"]
    assert "ZeroDivisionError:" in rows[2]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_that_were_started_walk_the_sweep_together(tmp_path, alone, rank):
    sweep = *PROBE, "task.fault=raise,kill,null", f"task.fault_rank={rank}"
    both = ranks(2, *train_command(tmp_path, *sweep))
    assert [process.wait().code for process in both] == [1, 1]
    assert statuses(tmp_path) == ["failed", "failed", "completed"]
    assert weights(tmp_path / "2") == weights(alone)
    assert result(tmp_path / "2")["world_size"] == 2
    assert len(table(both[0])) == 3


@pytest.mark.slow
def test_under_torchrun(tmp_path, alone):
    command = train_command(None, *PROBE, "seed=1,0")
    Process(*torchrun(*command), cwd=tmp_path).ok()
    (sweep,) = (tmp_path / "outputs").iterdir()
    assert weights(sweep / "1") == weights(alone) != weights(sweep / "0")


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_leaves_ends_the_sweep(tmp_path, rank):
    both = ranks(2, *train_command(tmp_path, *PROBE, "seed=0,1", "task.pause=0.5"))
    wait_until(lambda: lines(tmp_path / "0" / "metrics.jsonl"))
    both[rank].kill()
    assert both[1 - rank].wait(30).code != 0
    assert f"rank {rank}" in both[1 - rank].stderr


def test_a_rank_that_never_comes_is_named(tmp_path):
    env = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    train(tmp_path, *PROBE, "seed=0,1", "dist.timeout=1", env=env).fails("rank 1 never joined")


@pytest.mark.slow
def test_the_same_command_does_what_is_left(tmp_path, alone):
    sweep, hold, bug = tmp_path / "sweep", tmp_path / "hold", tmp_path / "bug"
    hold.touch()
    bug.touch()
    command = *PROBE, f"task.hold_while={hold}", f"task.fault_while={bug}", *local(2)
    run = train(sweep, *command, "task.fault=raise,null", "seed=0")
    wait_until(lambda: lines(sweep / "1" / "metrics.jsonl"))
    train(sweep, *command).fails("in use")
    run.signal(signal.SIGTERM)
    assert run.wait().code != 0
    assert statuses(sweep) == ["failed", "interrupted"]

    hold.unlink()
    bug.unlink()
    train(sweep, *command, "task.fault=raise,null", "seed=0").ok()
    assert weights(sweep / "0") == weights(sweep / "1") == weights(alone)
    assert result(sweep / "1")["starts"][1]["step"] > 0

    finished = result(sweep / "1")
    run = train(sweep, *command, "seed=5,0").ok()
    assert result(sweep / "1") == finished
    assert yaml.safe_load((sweep / "2" / "config.yaml").read_text())["seed"] == 5
    assert {row[0] for row in table(run)} == {"1", "2"}


def test_every_config_is_checked_first(tmp_path):
    train(tmp_path, *PROBE, "train.batch_size=8,0").fails("train.batch_size is 0")
    assert not (tmp_path / "0").exists()


@pytest.mark.slow
def test_a_job_has_the_config_of_a_single_run(tmp_path):
    fixed = "task=probe", "train.max_steps=1", "model.dropout=${optim.lr}", "train.ema=0.5"
    swept = "optim=adamw,sgd", "optim.lr=0.1,0.2", "+extra=[1,2]"
    train(tmp_path / "sweep", "-m", *fixed, *swept).ok()
    train(tmp_path / "one", *fixed, "optim=sgd", "optim.lr=0.2", swept[2]).ok()
    stored = [(tmp_path / name / "config.yaml").read_text() for name in ("sweep/3", "one")]
    assert stored[0] == stored[1]
    train(tmp_path / "bad", "-m", *fixed, *swept, "optim.betas.0=0.5").fails("optim.betas")


def test_hydras_own_values_are_each_jobs(tmp_path):
    train(tmp_path, *PROBE, "train.max_steps=1,2", "seed=${hydra:job.num}").ok()
    assert yaml.safe_load((tmp_path / "1" / "config.yaml").read_text())["seed"] == 1


@pytest.mark.slow
def test_evaluating_runs_of_different_tasks(tmp_path, alone):
    train(tmp_path / "digits", "train.max_steps=2").ok()
    evaluate(tmp_path / "sweep", "-m", f"checkpoint={alone},{tmp_path / 'digits'}", *local(2)).ok()
    assert result(tmp_path / "sweep" / "0")["metrics"] == result(alone)["metrics"]
    assert result(tmp_path / "sweep" / "1")["metrics"] == result(tmp_path / "digits")["metrics"]


@pytest.mark.slow
def test_optuna_gets_each_objective(tmp_path):
    search = "-m", "experiment=digits_search", "hydra.sweeper.n_trials=3", "train.max_steps=10"
    train(tmp_path, *search).ok()
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    found = [result(tmp_path / str(job)) for job in range(3)]
    assert best["best_value"] == max(one["metrics"]["accuracy"] for one in found)
    train(tmp_path, *search).ok()
    assert [result(tmp_path / str(job)) for job in range(4)] == [*found, {}]


@pytest.mark.slow
def test_optuna_outlasts_failed_trials(tmp_path):
    search = (
        *PROBE,
        "hydra/sweeper=optuna",
        "hydra.sweeper.sampler.seed=0",
        "hydra.sweeper.n_trials=6",
    )
    assert train(tmp_path / "a", *search, "task.fault=raise,null").wait().code == 1
    assert sorted(statuses(tmp_path / "a")) == ["completed", "failed"]
    run = train(tmp_path / "b", *search, "task.fault=kill", "seed=0,1")
    run.fails("SIGKILL")
    assert statuses(tmp_path / "b") == ["failed", "failed"]


@pytest.mark.parametrize(
    ("commands", "folders"),
    [
        ([[100], [200]], ["0"]),  # more steps for the same job
        ([[100], [200, 100]], ["1", "0"]),
        ([[100, 200], [300]], ["2"]),
        ([[100, 200], [200, 200]], ["1", "1"]),
    ],
)
def test_a_swept_length_tells_jobs_apart(tmp_path, commands, folders):
    for lengths in commands:
        sweep = Sweep(tmp_path)
        given = sweep.assign(
            [({"train": {"max_steps": n}}, {"train.max_steps": n}, Defaults()) for n in lengths]
        )
        sweep.save({})
        sweep.release()
    assert [folder.name for folder in given] == folders
