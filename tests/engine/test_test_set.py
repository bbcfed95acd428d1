"""`test_data()`, the sets' names, and the settings that follow epochs and layers."""

import os
import signal
from pathlib import Path

import inprocess
import pytest
import torch
from differential.ordered import Points, Unordered, model
from engine.toys import column, tensors
from torch.utils.data import Subset, random_split

from muster.engine import InputError
from muster.engine.checkpoint.reading import Checkpoint
from support import lines, result

CONFIG = Path(__file__).parents[1] / "differential" / "task" / "ordered.yaml"
predicted = []


class Named(Unordered):
    def eval_data(self):
        return {"near": Points(seed=2)}

    def test_data(self):
        return {"far": Points(seed=3), "further": Points(seed=4)}

    def predict(self, model, batch, name):
        return [{"set": name} for _ in batch[0]]

    def score(self, predictions, data, name):
        return {"error": len(name), "named": sum(one["set"] == name for one in predictions)}


class Stopped(Unordered):
    def predict(self, model, batch, name):
        predicted.append(name)
        if predicted.count("test") == 2 and name == "test":
            os.kill(os.getpid(), signal.SIGTERM)
        return super().predict(model, batch)


class SplitOnce(Unordered):
    def parts(self):
        return random_split(Points(), [11, 6, 6], torch.Generator().manual_seed(0))

    def train_data(self):
        return self.parts()[0]

    def eval_data(self):
        return self.parts()[1]

    def test_data(self):
        return self.parts()[2]


class SplitAgain(SplitOnce):
    def test_data(self):
        return random_split(Points(), [11, 6, 6])[2]


class SharesWithEvaluation(SplitOnce):
    def test_data(self):
        _, evaluation, test = self.parts()
        return Subset(test.dataset, [*evaluation.indices[:3], *test.indices])


def train(folder, task, *overrides):
    target = f"task._target_={task.__module__}.{task.__name__}"
    return inprocess.train(folder, inprocess.config_of(CONFIG, target, *overrides))


def test_predict_and_score_get_each_sets_name_and_no_limit_cuts_the_test(tmp_path):
    train(tmp_path, Named, "objective.metric=near/error", "eval.limit=4")
    assert result(tmp_path)["metrics"] == {"near/error": 4, "near/named": 4}
    tested = {"far/error": 3, "far/named": 23, "further/error": 7, "further/named": 23}
    assert result(tmp_path)["test_metrics"] == tested
    assert len(lines(tmp_path / "test" / "further" / "predictions.jsonl")) == 23
    assert (result(tmp_path)["step"], result(tmp_path)["test_step"]) == (9, 3)


@pytest.mark.parametrize("objective", ["error", "null"])
def test_a_stop_during_the_test_loses_no_batch(tmp_path, objective):
    keys = "eval.batch_size=5", f"objective.metric={objective}", "train.ema=0.5"
    train(tmp_path / "whole", Unordered, *keys)
    predicted.clear()
    train(tmp_path / "cut", Stopped, *keys)
    assert "test_metrics" not in result(tmp_path / "cut")
    train(tmp_path / "cut", Stopped, *keys)
    assert predicted.count("test") == 5
    assert result(tmp_path / "cut")["test_metrics"] == result(tmp_path / "whole")["test_metrics"]


def test_a_test_set_must_be_held_out(tmp_path):
    assert train(tmp_path / "once", SplitOnce).result()["test_metrics"]
    with pytest.raises(InputError, match="of the test set are in the training set too"):
        train(tmp_path / "again", SplitAgain)
    with pytest.raises(InputError, match="of the test set are in the evaluation set too"):
        train(tmp_path / "shares", SharesWithEvaluation)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("eval.split=test", "must choose nothing by the test set"),
        ("train.eval_every=epochs", "Give a number of steps, `epoch` or null"),
        ("train.checkpoint_every=-1", "Give a number of steps, `epoch` or null"),
        ("schedule.warmup_ratio=0.1", "Set one to null"),
    ],
)
def test_bad_settings_are_named(tmp_path, key, words):
    with pytest.raises(InputError, match=words):
        train(tmp_path, Unordered, key)


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        (["schedule.warmup_epochs=1.7"], 5),
        (["schedule.warmup_ratio=0.4", "schedule.warmup_epochs=null"], 4),
    ],
)
def test_a_warm_up_in_epochs_or_as_a_ratio(tmp_path, keys, steps):
    train(tmp_path, Unordered, "schedule.shape=constant", *keys)
    rates = [0.05 * min(number / steps, 1) for number in range(1, 10)]
    assert column(tmp_path, "train/lr") == pytest.approx(rates)
    assert column(tmp_path, "epoch") == [0, 0, 0, 1, 1, 1, 2, 2, 2]


class Rates(Unordered):
    def parameter_groups(self, model):
        own = {"params": [model[0].bias], "lr": 0.5, "lr_scale": 0.1}
        return [
            {"params": model[2].parameters()},
            {"params": [model[0].weight], "lr_scale": 0.25},
            own,
        ]

    def before_step(self, model, step):
        first, *others = (group["lr"] for group in step.optimizers[0].param_groups)
        for number, rate in enumerate(others):
            step.log(f"ratio{number}", rate / first)


def test_lr_scale_multiplies_the_configs_rate_and_no_groups_own(tmp_path):
    train(tmp_path / "shaped", Rates)
    assert column(tmp_path / "shaped", "train/ratio0") == pytest.approx([0.25] * 9)
    assert column(tmp_path / "shaped", "train/ratio1") == pytest.approx([10] * 9)
    cycle = "schedule._target_=torch.optim.lr_scheduler.OneCycleLR", "schedule.max_lr=0.1"
    with pytest.raises(InputError, match=r"would ignore schedule\.warmup_epochs"):
        train(tmp_path / "cycle", Rates, *cycle)
    train(tmp_path / "cycle", Rates, *cycle, "schedule.warmup_epochs=null")
    assert column(tmp_path / "cycle", "train/ratio0") == pytest.approx([0.25] * 9)


def test_the_average_warms_up_as_timms_does(tmp_path, caplog):
    keys = "train.ema=0.9999", "train.checkpoint_every=1", "train.keep_checkpoints=9"
    train(tmp_path / "slow", Unordered, *keys)
    assert "train.ema_warmup=true" in caplog.text
    run = train(tmp_path / "warm", Unordered, *keys, "train.ema_warmup=true")
    average = model()[0].weight.detach()
    for step in range(9):
        weight = Checkpoint(run.checkpoint(step + 1)).read("model")["model"]["0.weight"]
        average = average.lerp(weight, (1 + step) ** (-2 / 3))
    torch.testing.assert_close(tensors(tmp_path / "warm")["0.weight"], average)
