"""A loss that calls all_reduce is right where the ranks have equal shares, and else refused."""

import pytest
from engine.toys import assert_close, slow, train

TASK = "task._target_=reducing.Reducing"


@pytest.mark.parametrize(
    ("options", "size"),
    [((), 3), slow(("train.batch_size=5", "train.micro_batch_size=2"), 5)],
)
def test_a_ragged_batch_is_refused(tmp_path, options, size):
    run = train(tmp_path, 2, TASK, *options)
    run.fails("all_reduce", f"this batch of {size}", "train.drop_last=true")
    assert run.code == 2


@pytest.mark.slow
def test_it_is_refused_in_exact_mode(tmp_path):
    run = train(tmp_path, 2, TASK, "train.drop_last=true", "train.exact=true")
    run.fails("all_reduce", "train.exact cannot hold")


@pytest.mark.slow
def test_the_remedy_works(tmp_path):
    for ranks in (1, 2):
        train(tmp_path / str(ranks), ranks, TASK, "train.drop_last=true").ok()
    assert_close(tmp_path / "1", tmp_path / "2")


def test_it_is_refused_in_an_evaluation(tmp_path):
    run = train(tmp_path, 2, "task._target_=reducing.ReducingInPredict", "train.drop_last=true")
    run.fails("predict() calls a collective", "dist=single")
