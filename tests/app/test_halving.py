"""A sweep that stops its losers."""

import json
import signal

import pytest

from support import (
    Process,
    local,
    muster,
    result,
    torchrun,
    train,
    train_command,
    wait_until,
    weights,
)

RATES = "optim.lr=0.0001,0.001,0.002,0.05"
GRID = "-m", "task=probe", RATES
HALVED = *GRID, "halving.first_steps=3", "halving.factor=2"
ENDS = [("stopped", 3), ("stopped", 3), ("stopped", 6), ("completed", 12)]


def ends(folder):
    jobs = json.loads((folder / "sweep.json").read_text())["jobs"]
    results = [result(folder / job["folder"]) for job in jobs]
    return [(one["status"], one.get("step")) for one in results]


@pytest.mark.slow
@pytest.mark.parametrize("dist", [local(1), (*local(2), "dist.parallel=2"), None])
def test_the_winner_is_the_run_that_it_would_have_been(tmp_path, alone, dist):
    if dist:
        train(tmp_path, *HALVED, *dist).ok()
    else:
        Process(*torchrun(*train_command(tmp_path, *HALVED))).ok()
    assert ends(tmp_path) == ENDS
    assert weights(tmp_path / "3") == weights(alone)


@pytest.mark.slow
def test_on_slurm_each_rung_is_one_array(tmp_path, alone, cluster):
    run = train(tmp_path, *HALVED, "dist=slurm").ok()
    assert ends(tmp_path) == ENDS
    assert weights(tmp_path / "3") == weights(alone)
    assert run.stdout.count("Submitted job") == 3


@pytest.mark.slow
def test_stopped_jobs_are_shown_apart_and_can_be_taken_to_the_end(tmp_path):
    sweep = tmp_path / "sweep"
    train(sweep, *HALVED).ok()
    listed = json.loads(muster("status", "--json", sweep).ok().stdout)
    assert sorted((row["status"], row["step"]) for row in listed) == sorted(ENDS)
    assert "Training" not in train(sweep, *HALVED).ok().stdout
    assert ends(sweep) == ENDS

    train(None, f"resume={sweep}/0").ok()
    assert ends(sweep) == [("completed", 12), *ENDS[1:]]
    train(sweep, *GRID).ok()
    assert ends(sweep) == [("completed", 12)] * 4
    train(tmp_path / "plain", *GRID).ok()
    for job in "0123":
        assert weights(sweep / job) == weights(tmp_path / "plain" / job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "words"),
    [
        (signal.SIGKILL, "Paused at step 3"),
        (signal.SIGKILL, "Step 3:"),
        (signal.SIGTERM, "Step 6:"),
    ],
)
def test_a_killed_sweep_makes_the_same_choices(tmp_path, alone, number, words):
    command = *HALVED, "task.pause=0.03"
    run = train(tmp_path, *command)
    wait_until(lambda: words in run.stdout)
    run.signal(number)
    assert run.wait().code
    wait_until(lambda: not run.family())
    train(tmp_path, *command).ok()
    assert ends(tmp_path) == ENDS
    assert weights(tmp_path / "3") == weights(alone)


@pytest.mark.slow
def test_repeats_go_on_together_by_their_mean(tmp_path):
    train(tmp_path, "-m", "task=probe", "seed=0,1", "optim.lr=0,0.05", "halving.first_steps=6").ok()
    assert ends(tmp_path) == [("stopped", 6), ("completed", 12)] * 2


@pytest.mark.slow
def test_a_failure_ranks_last_and_a_tie_goes_to_the_earlier_job(tmp_path):
    grid = "-m", "task=probe", "task.text=a,b", "task.fault=raise,null"
    assert train(tmp_path, *grid, "halving.first_steps=3", "halving.factor=4").wait().code == 1
    assert [status for status, _ in ends(tmp_path)] == ["failed", "completed", "failed", "stopped"]


@pytest.mark.slow
def test_a_score_that_is_not_finite_ranks_last(tmp_path):
    for name in ("nan", "7"):
        (tmp_path / name).write_text(name)
    files = f"task.file={tmp_path}/nan,{tmp_path}/7"
    halving = "objective.metric=read", "halving.first_steps=3"
    train(tmp_path / "sweep", "-m", "task=probe", files, *halving).ok()
    assert ends(tmp_path / "sweep") == [("stopped", 3), ("completed", 12)]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ((*HALVED, "objective.metric=null"), "objective.metric"),
        ((*HALVED, "task._target_=probe.Unscored"), "evaluation set"),
        ((*HALVED, "halving.factor=1"), "halving.factor"),
        (("task=probe", "halving.first_steps=3"), "-m"),
        ((*HALVED, "hydra/sweeper=optuna"), "Optuna"),
    ],
)
def test_what_cannot_be_ranked_is_refused_before_any_job(tmp_path, overrides, words):
    train(tmp_path, *overrides).fails(words)
    assert not list(tmp_path.rglob("result.json"))
