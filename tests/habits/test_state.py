"""State that a resume must keep, or else notice that it has lost."""

import random
import shutil
from collections import deque

import pytest
import torch
from engine.toys import column, tensors
from habits.running import assert_continues, files_of, target, train
from tasks.classifier import Classifier
from torch import nn

from muster.engine import InputError
from muster.engine.guards import resume


class Warming(nn.Module):
    """It keeps a counter beside its last activation."""

    calls = 0

    def forward(self, inputs):
        self.calls += self.training
        self.last = inputs.detach()
        return inputs * min(1, self.calls / 30)


class SetsItselfUp(nn.Module):
    """Its flag says that a hook is installed, which no checkpoint can hold."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Identity()
        self.is_set_up = False

    def forward(self, inputs):
        if not self.is_set_up:
            self.inner.register_forward_hook(lambda module, given, output: output.tanh())
            self.is_set_up = True
        return self.inner(inputs)


class WithLayer(Classifier):
    """`token` names the layer in the middle."""

    def build_model(self, make):
        layers = {"counter": Warming(), "flag": SetsItselfUp(), "norm": nn.BatchNorm1d(32)}
        model = make()
        model[1] = layers[self.token]
        return model


@pytest.mark.parametrize("layer", ["counter", "flag", "norm"])
def test_a_module_continues_to_the_same_bits(tmp_path, layer):
    assert_continues(tmp_path, WithLayer, f"task.token={layer}")


class Counts(Classifier):
    calls = 0

    def loss(self, model, batch):
        self.calls += 1
        total, count = super().loss(model, batch)
        return total * min(1, self.calls / 30), count


class KeepsItsCount(Counts):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class DrawsFromItsOwnGenerator(Classifier):
    def __init__(self, token):
        self.generator = random.Random(0)

    def loss(self, model, batch):
        inputs, labels = batch
        return super().loss(model, (inputs + self.generator.random(), labels))


@pytest.mark.parametrize("task", [Counts, DrawsFromItsOwnGenerator])
def test_a_resume_that_has_lost_state_stops_before_it_changes_anything(tmp_path, task):
    train(tmp_path, task, stop=15)
    before = files_of(tmp_path, "checkpoints/**/*"), column(tmp_path)
    with pytest.raises(InputError, match=r"loss in step 16 is .* state_dict\(\)"):
        train(tmp_path, task)
    assert (files_of(tmp_path, "checkpoints/**/*"), column(tmp_path)) == before


def test_a_checkpoint_of_a_run_that_went_on_is_proved_too(tmp_path):
    train(tmp_path, Counts, stop=15)
    shutil.rmtree(max(tmp_path.glob("checkpoints/step_*")))
    with pytest.raises(InputError, match="loss in step 11 is"):
        train(tmp_path, Counts)


def test_the_remedy_for_lost_state_works(tmp_path):
    assert_continues(tmp_path, KeepsItsCount)


def test_a_checkpoint_with_no_record_continues(tmp_path):
    train(tmp_path, Counts, stop=15)
    (max(tmp_path.glob("checkpoints/step_*")) / resume.FILE).unlink()
    assert train(tmp_path, Counts)["samples"] == 200


def test_a_run_that_goes_on_makes_no_pass_for_the_record(tmp_path, monkeypatch):
    passes = []
    loss = Classifier.loss
    monkeypatch.setattr(Classifier, "loss", lambda *given: passes.append(1) or loss(*given))
    train(tmp_path, Classifier)
    assert len(passes) == 40


class Smoothed(torch.optim.Optimizer):
    """Steps along the mean of the last three gradients."""

    def __init__(self, params, lr, **unused):
        super().__init__(params, {"lr": lr})

    def recent(self, parameter):
        return self.state[parameter].setdefault("recent", deque(maxlen=3))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                recent = self.recent(parameter)
                recent.append(parameter.grad.clone())
                parameter -= group["lr"] * sum(recent) / len(recent)


class HoldsAGenerator(Smoothed):
    def recent(self, parameter):
        self.state[parameter].setdefault("numbers", (number for number in range(9)))
        return super().recent(parameter)


def test_a_bounded_deque_in_an_optimizer_keeps_its_bound(tmp_path):
    assert_continues(tmp_path, Classifier, f"optim._target_={target(Smoothed)}")


def test_what_cannot_be_stored_is_refused_at_the_first_save(tmp_path):
    with pytest.raises(InputError, match="generator"):
        train(tmp_path, Classifier, f"optim._target_={target(HoldsAGenerator)}")
    assert len(column(tmp_path)) <= 11


def test_an_average_has_averaged_statistics(tmp_path):
    train(tmp_path, WithLayer, "task.token=norm", "train.ema=0.9999")
    assert (tensors(tmp_path)["1.running_var"] - 1).abs().max() < 0.05
    assert tensors(tmp_path)["1.num_batches_tracked"] == 40


class FirstGroupFrozen(Classifier):
    def build_model(self, make):
        model = make()
        model[0].requires_grad_(False)
        return model

    def parameter_groups(self, model):
        return [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[3].parameters()}]

    def before_step(self, model, step):
        assert [group["lr"] for group in step.optimizers[0].param_groups] == [0.5, 0.01]
        model[0].requires_grad_(step.number > 20)


def test_groups_keep_the_order_that_the_task_gave(tmp_path):
    assert_continues(tmp_path, FirstGroupFrozen)


def test_a_file_that_nfs_holds_back_does_not_stop_a_resume(tmp_path):
    train(tmp_path, Classifier, "train.keep_checkpoints=1", stop=15)
    left = tmp_path / "checkpoints" / "step_000000010"
    left.mkdir()
    (left / ".nfs0000000001").touch()
    assert train(tmp_path, Classifier, "train.keep_checkpoints=1")["accuracy"] > 0.9
