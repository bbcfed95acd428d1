"""`fork=`, and the saves that bound what a death costs."""

import shutil

import pytest
import torch
from engine.steps import assert_equals, command, run
from engine.toys import checkpoints, column
from tasks.recipes import RATE, Regression, Thawed, Trunk, batches

import support
from engine import toys
from muster.engine import InputError
from support import lines, result, weights

KEEP = "train.keep_checkpoints=9"


def at(folder, step):
    return folder / "checkpoints" / f"step_{step:08d}"


def plain(options_at):
    """Regression's loop, with the optimizer's options as a function of the step."""
    model = Regression().build_model(Trunk)
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    for number, x, y in batches():
        optimizer.param_groups[0].update(options_at(number))
        optimizer.zero_grad()
        (model(x) - y).square().sum().div(len(x)).backward()
        optimizer.step()
    return model


def stored(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("task", ["Thawed", "Contrastive", "Adversarial"])
def test_a_fork_with_no_change_ends_as_its_source_which_it_leaves_alone(tmp_path, task):
    source = run(tmp_path / "source", task, KEEP, "train.ema=0.5")
    before = stored(source)
    fork = run(tmp_path / "fork", task, KEEP, "train.ema=0.5", f"fork={at(source, 4)}")
    assert weights(fork) == weights(source)
    assert lines(fork / "metrics.jsonl") == lines(source / "metrics.jsonl")
    assert stored(source) == before


def test_a_fork_takes_new_options_and_keeps_the_momentum(tmp_path):
    source = run(tmp_path / "source", "Regression", KEEP)
    changes = "optim.lr=0.01", "optim.weight_decay=0.1"
    fork = run(tmp_path / "fork", "Regression", KEEP, f"fork={at(source, 4)}", *changes)
    assert_equals(fork, plain(lambda n: {"lr": 0.01, "weight_decay": 0.1} if n > 4 else {}))
    assert column(fork, "train/lr") == [0.05] * 4 + [0.01] * 4
    assert result(fork)["fork"] == {
        "run": str(source),
        "checkpoint": str(at(source, 4)),
        "step": 4,
        "changes": {"optim.lr": [0.05, 0.01], "optim.weight_decay": [None, 0.1]},
    }


def test_a_fork_keeps_what_a_hook_has_set(tmp_path):
    source = run(tmp_path / "source", "Thawed", KEEP)
    fork = run(tmp_path / "fork", "Thawed", f"fork={at(source, 4)}", "train.log_every=2")
    assert_equals(fork, Thawed().plain())


def test_a_cool_down_equals_the_run_that_planned_it(tmp_path):
    cool = "schedule.shape=wsd", "schedule.decay_ratio=0.5"
    source = run(tmp_path / "source", "Regression", KEEP, "train.max_steps=6")
    fork = run(tmp_path / "fork", "Regression", f"fork={at(source, 4)}", *cool)
    assert weights(fork) == weights(run(tmp_path / "planned", "Regression", *cool))


def test_a_torch_scheduler_is_built_anew_for_another_length(tmp_path):
    cosine = "schedule=null", "schedule._target_=torch.optim.lr_scheduler.CosineAnnealingLR"
    source = run(tmp_path / "source", "Regression", KEEP, *cosine, "train.max_steps=5")
    fork = run(tmp_path / "fork", "Regression", *cosine, f"fork={at(source, 2)}")
    planned = run(tmp_path / "planned", "Regression", *cosine)
    assert column(fork, "train/lr")[2:] == pytest.approx(column(planned, "train/lr")[2:])


def test_a_fork_must_have_steps_to_take(tmp_path):
    source = run(tmp_path / "source", "Regression")
    with pytest.raises(InputError, match=r"Set train\.max_steps to more"):
        run(tmp_path / "fork", "Regression", f"fork={source}")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_fork_brings_its_config_and_outlives_its_source(tmp_path, strategy):
    source = tmp_path / "source"
    fork = tmp_path / "fork"
    command(source, 2, "Regression", KEEP, f"train.strategy={strategy}").ok()
    stop = {"STOP_AT": "5 SIGKILL"}
    killed = support.train(fork, f"fork={at(source, 4)}", "optim.lr=0.01", env=stop).wait()
    assert "Running on 2 ranks" in killed.stdout, killed.output
    shutil.rmtree(source)
    support.train(None, f"resume={fork}").ok()
    assert_equals(fork, plain(lambda n: {"lr": 0.01} if n > 4 else {}))


@pytest.mark.slow
def test_forks_can_be_swept_and_what_the_state_overrules_is_refused(tmp_path):
    source = tmp_path / "source"
    command(source, 1, "Regression", KEEP).ok()
    fork = f"fork={at(source, 4)}"
    support.train(tmp_path / "sweep", "-m", fork, "optim.lr=0.01,0.02").ok()
    assert_equals(tmp_path / "sweep" / "1", plain(lambda n: {"lr": 0.02} if n > 4 else {}))
    refused = tmp_path / "refused"
    support.train(refused, fork, "optim=adamw").fails("optim._target_", "train.init_from=")
    support.train(refused, fork, f"resume={source}").fails("either resume=")
    support.train(refused, f"fork={source}/model.safetensors").fails("is no checkpoint")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_checkpoint_minutes_save_between_the_planned_checkpoints(tmp_path, ranks):
    options = "train.checkpoint_every=null", "train.eval_every=null", "task.pause=0.1", KEEP
    toys.train(tmp_path, ranks, *options, "train.checkpoint_minutes=0.005").ok()
    assert len(checkpoints(tmp_path)) > 2


@pytest.mark.slow
def test_a_kill_while_scoring_loses_no_step(tmp_path):
    options = "train.checkpoint_every=null", "objective.metric=null"
    assert toys.train(tmp_path, 1, *options, fault="score 2 0 SIGKILL").wait().code not in (0, 75)
    toys.train(tmp_path, 1, *options).ok()
    assert result(tmp_path)["starts"][-1]["step"] in (
        5,
        10,
    )  # The second may not have been written.
    assert checkpoints(tmp_path) == [14]
