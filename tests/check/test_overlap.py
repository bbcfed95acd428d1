"""The search for evaluation samples in the training set."""

import random

import pytest
import torch
from check.faults import Points, SplitOnce, SplitTwice
from torch.utils.data import ConcatDataset, Subset

from muster.check import overlap
from muster.check.overlap import find_overlap
from muster.engine import Shards, Task
from muster.engine.parts.seeds import seed_all


class Given(Task):
    def __init__(self, training, evaluation):
        self.train_data = lambda: training
        self.eval_data = lambda: evaluation


class Flipped(Points):
    def __getitem__(self, index):
        point, label = super().__getitem__(index)
        return point.flip(0) if random.random() < 0.5 else point, label


class Counted:
    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        return torch.tensor([index] * 8)


def test_two_calls_of_random_split_are_counted_exactly_despite_augmentation():
    task = SplitTwice()
    seed_all(0, "data")
    trained = set(task.train_data().indices)
    seed_all(0, "eval data")
    shared = len(trained & set(task.eval_data().indices))
    verdict = find_overlap(task, 0)
    assert verdict.outcome == "FAILED"
    assert f"{shared} of the 20 samples" in verdict.text


def test_one_split_passes_and_says_what_was_read():
    verdict = find_overlap(SplitOnce(), 0)
    assert verdict.outcome == "ok"
    assert "all 80 samples of the training set and all 20" in verdict.text


def test_subsets_of_two_datasets_of_one_length_share_nothing():
    task = Given(Subset(Points(100, 0), range(80)), Subset(Points(100, 1), range(20)))
    assert find_overlap(task, 0).outcome == "ok"


THREE_LEAKED = ConcatDataset([Points(30, 1), Subset(Points(50, 0), [4, 17, 49])])


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [
        (Points(50, 0), THREE_LEAKED),
        (Points(50, 0), {"clean": Points(9, 2), "test": THREE_LEAKED}),
        (Points(50, 0), [{"id": n, "x": x} for n, (x, _) in enumerate(THREE_LEAKED)]),
        (Shards([5, 0], lambda seed: iter(Points(50, seed))), THREE_LEAKED),
    ],
)
def test_copies_are_found_by_their_content(training, evaluation):
    assert "3 of 33 samples" in find_overlap(Given(training, evaluation), 0).text


@pytest.mark.parametrize("kind", [Points, Flipped])
def test_augmentation_hides_no_leak(kind):
    evaluation = ConcatDataset([kind(50, 0, jitter=0.1 * (kind is Points))])
    training = Points(50, 0, jitter=0.1) if kind is Points else Points(50, 0)
    assert "50 of 50 samples" in find_overlap(Given(training, evaluation), 0).text


def test_what_the_training_set_repeats_is_only_mentioned():
    blank = [(torch.zeros(12), 0)]
    verdict = find_overlap(Given([*Points(50, 0), *blank * 3], [*Points(9, 1), *blank]), 0)
    assert verdict.outcome == "ok"
    assert "1 are like samples" in verdict.text


def test_overlap_that_is_meant_is_no_failure():
    data = Points(50, 0)
    assert find_overlap(Given(data, {"train": data, "test": Points(9, 1)}), 0).outcome == "ok"
    task = Given(data, data)
    assert find_overlap(task, 0).outcome == "FAILED"
    task.evaluates_on_training_data = True
    assert find_overlap(task, 0).outcome == "skipped"


def test_the_search_of_a_huge_set_ends_and_says_how_far_it_came(monkeypatch):
    monkeypatch.setattr(overlap, "SECONDS", 0)
    verdict = find_overlap(Given(Counted(), Subset(Points(99, 0), range(40))), 0)
    assert (
        "32 of the 1,000,000,000,000 samples of the training set and 32 of the 40" in verdict.text
    )
