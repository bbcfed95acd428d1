"""Losses that would train on the wrong gradient or on none, each beside its innocent twins."""

import pytest
import torch
import torch.nn.functional as F
from habits.running import train
from tasks.classifier import Classifier

from muster.engine import InputError


def each(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


MEANS = {
    "torch's default": F.cross_entropy,
    "a mean of its own": lambda z, y: each(z, y).mean(),
    "a sum divided by the count": lambda z, y: each(z, y).sum() / len(y),
    "a mean and a penalty": lambda z, y: F.cross_entropy(z, y) + 0.01 * z.square().mean(),
    "a blend": lambda z, y: 0.7 * F.cross_entropy(z, y) + 0.3 * F.cross_entropy(z, 1 - y),
    "a negated mean": lambda z, y: -z.log_softmax(1).gather(1, y[:, None]).mean(),
    "a mean of chosen samples": lambda z, y: each(z, y)[y >= 0].mean(),
    "a mean in another dtype": lambda z, y: F.mse_loss(z[:, 0].double(), y.double()).float(),
}
SUMS = {
    "a mean times its count": lambda z, y: F.cross_entropy(z, y) * len(y),
    "a mean times a tensor": lambda z, y: (y >= 0).sum() * F.cross_entropy(z, y),
    "each sample's own mean": lambda z, y: (z - y[:, None]).square().mean(1).sum(),
    "a mean over outputs of sums": lambda z, y: (z - y[:, None]).square().sum(0).mean(),
    "a loop over samples": lambda z, y: sum(map(F.cross_entropy, z, y)),
    "half a sum": lambda z, y: each(z, y).sum() / 2,
    "a sum and a small mean": lambda z, y: each(z, y).sum() + 0.01 * z.square().mean(),
}


class Chosen(Classifier):
    """`token` names its loss."""

    def loss(self, model, batch):
        inputs, labels = batch
        return (MEANS | SUMS)[self.token](model(inputs), labels), len(labels)


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_with_a_count_is_refused_at_the_first_step(tmp_path, name):
    with pytest.raises(InputError, match=r"(?s)returns a mean.*return loss \* count, count"):
        train(tmp_path, Chosen, f"task.token={name}", "train.max_steps=1")


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_trains(tmp_path, name):
    assert train(tmp_path, Chosen, f"task.token={name}", "train.max_steps=2")["samples"] == 200


def test_a_mean_of_one_sample_is_its_sum(tmp_path):
    one = "train.micro_batch_size=1", "train.max_steps=2"
    mean = train(tmp_path / "mean", Chosen, "task.token=a mean of its own", *one)
    assert mean == train(tmp_path / "sum", Classifier, *one)


class Masked(Classifier):
    """Only every `token`th step has targets."""

    def before_step(self, model, step):
        self.has_targets = step.number % int(self.token) == 0

    def loss(self, model, batch):
        inputs, labels = batch
        labels = labels if self.has_targets else torch.full_like(labels, -100)
        return F.cross_entropy(model(inputs), labels, reduction="sum"), (labels != -100).sum()


@pytest.mark.parametrize(("steps", "last"), [(100, 20), (5, 5)])
def test_a_run_with_no_targets_is_stopped(tmp_path, steps, last):
    with pytest.raises(InputError, match=f"no target in steps 1 to {last},"):
        train(tmp_path, Masked, "task.token='1000'", f"train.max_steps={steps}")


def test_a_stop_does_not_hide_a_row_of_empty_steps(tmp_path):
    train(tmp_path, Masked, "task.token='1000'", stop=15)
    with pytest.raises(InputError, match="no target in steps 1 to 20,"):
        train(tmp_path, Masked, "task.token='1000'")


def test_rare_targets_are_learned_from(tmp_path):
    assert train(tmp_path, Masked, "task.token='8'", "train.max_steps=160")["accuracy"] > 0.8


class Narrow(Classifier):
    def build_model(self, make):
        return make().bfloat16()

    def logits(self, model, inputs):
        return model(inputs.bfloat16()).float()


class NarrowBase(Classifier):
    """Only its frozen layer is in bf16, as under LoRA."""

    def build_model(self, make):
        model = make()
        model[0].bfloat16().requires_grad_(False)
        return model

    def logits(self, model, inputs):
        return model[1:](model[0](inputs.bfloat16()).float())


class Widened(Narrow):
    """It follows the message's remedy."""

    logits = Classifier.logits

    def build_model(self, make):
        return super().build_model(make).float()


def test_weights_that_train_in_bf16_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"0\.weight is trained in bf16.*\.float\(\)"):
        train(tmp_path, Narrow)


@pytest.mark.parametrize(("task", "precision"), [(NarrowBase, "fp32"), (Widened, "bf16")])
def test_bf16_is_fine_where_no_update_is_lost(tmp_path, task, precision):
    assert train(tmp_path, task, f"train.precision={precision}")["accuracy"] > 0.75
