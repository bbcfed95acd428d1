"""Datasets that leak, or that loader workers would read wrongly, beside their innocent twins."""

import os

import pytest
import torch
from habits.running import assert_continues, train
from tasks.classifier import Classifier, points
from torch.utils.data import Subset, TensorDataset, random_split

from muster.engine import InputError
from support import weights


class TwoSplits(Classifier):
    def parts(self):
        return random_split(points(200, 0), [160, 40])

    def train_data(self):
        return self.parts()[0]

    def eval_data(self):
        return self.parts()[1]


class TwoShuffles(TwoSplits):
    """As with scikit-learn's train_test_split: no `Subset` tells of the split."""

    def parts(self):
        order = torch.randperm(200)
        return [TensorDataset(*points(200, 0)[part]) for part in (order[:160], order[160:])]


class SeededSplits(TwoSplits):
    def parts(self):
        return random_split(points(200, 0), [160, 40], torch.Generator().manual_seed(0))


class OneSet(TwoSplits):
    def parts(self):
        return points(200, 0), points(200, 0)


class StartOfTheTrainingSet(TwoSplits):
    def parts(self):
        return points(200, 0), Subset(points(200, 0), range(40))


class MeansToOverlap(TwoSplits):
    evaluates_on_training_data = True


@pytest.mark.parametrize("task", [TwoSplits, TwoShuffles])
def test_two_splits_are_refused(tmp_path, task):
    with pytest.raises(InputError, match=r"of the 40 samples .* are in the training set too"):
        train(tmp_path, task)


@pytest.mark.parametrize("task", [SeededSplits, OneSet, StartOfTheTrainingSet, MeansToOverlap])
def test_one_split_and_an_overlap_on_purpose_train(tmp_path, task):
    assert train(tmp_path, task)["accuracy"] > 0.8


class OpenFile:
    """Opens its file once. Forked workers would share one offset."""

    def __init__(self, path):
        inputs, self.labels = points(400, 0).tensors
        with open(path, "wb") as file:
            file.write(inputs.numpy().tobytes())
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.file.seek(64 * index)
        os.sched_yield()
        row = bytearray(self.file.read(64).ljust(64, b"\0"))
        return torch.frombuffer(row, dtype=torch.float32), self.labels[index]


class ReadsAnOpenFile(Classifier):
    def train_data(self):
        return OpenFile(self.token)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_workers_do_not_share_the_offset_of_an_open_file(tmp_path):
    train(tmp_path / "plain", Classifier)
    train(tmp_path / "run", ReadsAnOpenFile, f"task.token={tmp_path}/points", "train.workers=2")
    assert weights(tmp_path / "run") == weights(tmp_path / "plain")


class Scaled:
    def __init__(self):
        self.points = points(400, 0)
        self.scale = 1.0

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, label = self.points[index]
        return inputs * self.scale, label


class Growing(Scaled):
    def set_step(self, number):
        self.scale = 1 + number / 10


class ChangesItsData(Classifier):
    def train_data(self):
        self.data = Scaled()
        return self.data

    def before_step(self, model, step):
        self.data.scale = 1 + step.number / 10


class DataChangesItself(Classifier):
    def train_data(self):
        return Growing()


class ScalesInLoss(Classifier):
    def before_step(self, model, step):
        self.scale = 1 + step.number / 10

    def loss(self, model, batch):
        return super().loss(model, (batch[0] * self.scale, batch[1]))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hook_that_changes_the_dataset_is_refused(tmp_path, workers):
    with pytest.raises(InputError, match=r"has changed.*set_step\(number\)"):
        train(tmp_path, ChangesItsData, f"train.workers={workers}")


@pytest.mark.parametrize("workers", [0, 2])
def test_set_step_changes_it_for_workers_and_after_a_resume(tmp_path, workers):
    assert_continues(tmp_path, DataChangesItself, f"train.workers={workers}")
    train(tmp_path / "plain", ScalesInLoss)
    assert weights(tmp_path / "whole") == weights(tmp_path / "plain")
