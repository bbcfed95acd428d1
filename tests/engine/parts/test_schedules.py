"""Any schedule, across a stop. `train/lr` is the learning rate that was used."""

import pytest
import torch
from engine.steps import assert_equals, command, run, run_with_a_stop
from engine.toys import column
from tasks.recipes import Adversarial, Regression, Thawed, Trunk, batches
from torch.optim import lr_scheduler as torchs

from muster.engine import InputError

TARGET = "schedule._target_=torch.optim.lr_scheduler."
PARTS = [
    f"{{_target_: torch.optim.lr_scheduler.{name}}}"
    for name in ("LinearLR", "CosineAnnealingLR, T_max: 5")
]


def sequence(optimizer):
    parts = [torchs.LinearLR(optimizer), torchs.CosineAnnealingLR(optimizer, 5)]
    return torchs.SequentialLR(optimizer, parts, [3])


@pytest.mark.parametrize(
    ("overrides", "make"),
    [
        (["OneCycleLR", "schedule.max_lr=0.1"], lambda one: torchs.OneCycleLR(one, 0.1, 8)),
        (["CosineAnnealingLR"], lambda one: torchs.CosineAnnealingLR(one, 8)),
        (["MultiStepLR", "schedule.milestones=[2,6]"], lambda one: torchs.MultiStepLR(one, [2, 6])),
        (
            ["CyclicLR", "schedule.base_lr=0.01", "schedule.max_lr=0.1", "schedule.step_size_up=2"],
            lambda one: torchs.CyclicLR(one, 0.01, 0.1, 2),
        ),
        (
            [
                "SequentialLR",
                "schedule.milestones=[3]",
                f"schedule.schedulers=[{', '.join(PARTS)}]",
            ],
            sequence,
        ),
    ],
)
def test_torchs_schedulers(tmp_path, monkeypatch, overrides, make):
    run_with_a_stop(tmp_path, monkeypatch, Regression, TARGET + overrides[0], *overrides[1:])
    model = Regression().build_model(Trunk)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    scheduler = make(optimizer)
    rates = []
    for _, x, y in batches():
        optimizer.zero_grad()
        (model(x) - y).square().sum().div(len(x)).backward()
        optimizer.step()
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert column(tmp_path, "train/lr") == rates
    assert_equals(tmp_path, model)


@pytest.mark.parametrize("stop", [3, 4, 5])
@pytest.mark.parametrize("lost", [False, True])
def test_a_plateau_counts_each_evaluation_once(tmp_path, monkeypatch, stop, lost):
    class Flat(Regression):
        def score(self, predictions, data):
            return {"flat": 1.0}

    options = TARGET + "ReduceLROnPlateau", "schedule.patience=0", "schedule.factor=0.5"
    options += "objective.metric=flat", "train.eval_every=2"
    monkeypatch.setenv("STOP_AT", f"{stop} SIGTERM")
    run(tmp_path, Flat, *options)
    monkeypatch.delenv("STOP_AT")
    if lost:  # As after a kill: the checkpoint is older than its evaluation's row.
        (tmp_path / "checkpoints" / f"step_{stop:08d}").rename(tmp_path / "lost")
    run(tmp_path, Flat, *options)
    assert column(tmp_path, "train/lr") == [0.05] * 4 + [0.025] * 2 + [0.0125] * 2


@pytest.mark.parametrize("task", [Thawed, Adversarial])
def test_each_optimizer_and_each_thawed_group_has_the_schedule(tmp_path, monkeypatch, task):
    rates = []

    class Watching(task):
        def after_step(self, model, step):
            rates[:] = [group["lr"] for one in step.optimizers for group in one.param_groups]

    options = TARGET + "ExponentialLR", "schedule.gamma=0.5"
    groups = ["train.groups=[{match: 'trunk.*', lr: 0.01}]"] if task is Thawed else []
    run_with_a_stop(tmp_path, monkeypatch, Watching, *options, *groups)
    assert [rate * 2**8 for rate in rates] == ([0.05, 0.01] if groups else [0.05, 0.05, 0.01])


def test_wsd_and_a_target_from_the_command_line(tmp_path):
    wsd = "schedule=wsd", "schedule.warmup_steps=2", "schedule.decay_ratio=0.5"
    command(tmp_path / "wsd", 1, "Regression", *wsd).ok()
    factors = [rate / 0.05 for rate in column(tmp_path / "wsd", "train/lr")]
    assert factors == pytest.approx([0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    stepped = "schedule=cosine", f"+{TARGET}StepLR", "+schedule.step_size=4"
    command(tmp_path / "stepped", 1, "Regression", *stepped).ok()
    assert column(tmp_path / "stepped", "train/lr") == pytest.approx([0.05] * 4 + [0.005] * 4)


def test_a_hook_may_set_the_rate_and_is_told_if_the_schedule_does_too(
    tmp_path, monkeypatch, caplog
):
    class Setting(Regression):
        def after_step(self, model, step):
            if step.number == 2:
                step.optimizers[0].param_groups[0]["lr"] = 0.01

    run_with_a_stop(tmp_path / "constant", monkeypatch, Setting)
    assert column(tmp_path / "constant", "train/lr") == [0.05] * 2 + [0.01] * 6
    assert "changed a learning rate" not in caplog.text
    run(tmp_path / "cosine", Setting, "schedule.shape=cosine")
    assert "use schedule=constant" in caplog.text


def test_what_a_scheduler_cannot_do_is_refused(tmp_path):
    cycle = TARGET + "OneCycleLR", "schedule.max_lr=0.1"
    with pytest.raises(InputError, match="ends after 5 steps"):
        run(tmp_path, Regression, *cycle, "schedule.total_steps=5")
    with pytest.raises(InputError, match=r"Set objective\.metric"):
        run(tmp_path, Regression, TARGET + "ReduceLROnPlateau")
    run(tmp_path, Regression, *cycle)
    with pytest.raises(InputError, match="cannot be stretched"):
        run(tmp_path, Regression, *cycle, "train.max_steps=12")
