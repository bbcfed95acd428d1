"""What a loader worker inherits from its rank, or is sent."""

import gc
import os
import weakref

import inprocess
import pytest
import torch
from engine.toys import assert_identical, train

from muster.engine.reading.loading import load
from support import TASKS


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_forked_worker_frees_none_of_its_ranks_garbage():
    """That may hold pinned memory, which only the rank can free."""
    freed_by = []

    def collect(key):
        gc.collect()
        return freed_by

    gc.disable()
    try:
        weakref.finalize(Cycle(), lambda: freed_by.append(os.getpid()))
        assert list(load(collect, [0], 1, torch.device("cpu"))) == [[]]
    finally:
        gc.enable()
    assert collect(0) == [os.getpid()]


def test_no_cycle_keeps_a_batch_in_exact_mode(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TASKS)
    import recipes

    batches = []
    alive = []

    def loss(task, model, batch):
        batches.append(weakref.ref(batch[0]))
        alive.append(sum(batch() is not None for batch in batches))
        return (model(batch[0]) - batch[1]).square().sum(), len(batch[0])

    monkeypatch.setattr(recipes.Regression, "loss", loss)
    options = "train.exact=true", "train.micro_batch_size=5", "train.max_steps=12"
    gc.disable()
    try:
        inprocess.train(tmp_path, inprocess.config_of(TASKS / "task/recipe.yaml", *options))
    finally:
        gc.enable()
    assert len(batches) >= 20
    assert max(alive) <= 4


@pytest.mark.slow
def test_a_spawned_worker_is_not_sent_the_model(tmp_path, unbroken):
    options = "train.max_steps=3", "guards.data=false"
    train(tmp_path, 1, *options, "task._target_=spawning.Spawning", "eval.workers=1").ok()
    assert_identical(tmp_path, unbroken(1, *options))
