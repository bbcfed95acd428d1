"""train.exact: the same bits on any number of ranks."""

import pytest
import torch
from engine.toys import ROUGH, assert_close, assert_identical, kill_and_continue, slow, train
from hypothesis import given
from hypothesis import strategies as st

from muster.engine.batches import split_evenly
from muster.engine.strategies.exact import add_up, subtrees

EXACT = *ROUGH, "train.exact=true"


@pytest.mark.parametrize(("ranks", "workers"), [(2, 2), (3, 0), slow(6, 0)])
def test_any_number_of_ranks_gives_the_same_bits(tmp_path, unbroken, ranks, workers):
    process = train(tmp_path, ranks, *EXACT, f"train.workers={workers}").ok()
    assert_identical(tmp_path, unbroken(1, *EXACT))
    assert ("Only 5 of 6 ranks have work" in process.stderr) == (ranks == 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "train.exact_lanes=3 train.clip_grad=0.1 train.ema=0.5 model.tied=true",
        "train.precision=bf16 train.exact_lanes=7",
        "train.precision=fp16 optim=sgd",
        "model._target_=toy.Wide train.max_steps=3",
    ],
)
def test_with_many_micro_batches_in_a_lane(tmp_path, options):
    many = "task.samples=101", "train.batch_size=45", "train.micro_batch_size=3", *options.split()
    for ranks in (1, 2, 3):
        train(tmp_path / str(ranks), ranks, *EXACT, *many).ok()
        assert_identical(tmp_path / str(ranks), tmp_path / "1")


@pytest.mark.slow
def test_it_resumes_on_another_number_of_ranks(tmp_path, unbroken):
    kill_and_continue(tmp_path, 3, *EXACT, then=2)
    assert_identical(tmp_path, unbroken(1, *EXACT))


@pytest.mark.slow
def test_it_learns_what_the_default_does(unbroken):
    assert_close(unbroken(1, "train.exact=true"), unbroken(1))


@given(lanes=st.integers(1, 40), ranks=st.integers(1, 50))
def test_the_tree_adds_alike_however_its_lanes_are_dealt(lanes, ranks):
    generator, root = torch.Generator().manual_seed(lanes), range(lanes)
    values = torch.randn(lanes, 64, generator=generator) * torch.logspace(-3, 3, lanes)[:, None]

    def whole(node):
        return add_up(node, {range(lane, lane + 1): values[lane].clone() for lane in node})

    nodes = [subtrees(root, owned) for owned in split_evenly(root, ranks)]
    assert [lane for own in nodes for node in own for lane in node] == list(root)
    assert max(map(len, nodes)) <= 2 * lanes.bit_length()
    assert add_up(root, {node: whole(node) for own in nodes for node in own}).equal(whole(root))


def test_the_gradients_held_do_not_grow_with_the_micro_batches(tmp_path):
    counting = "task._target_=toy.CountsGradients", "task.samples=400", "train.batch_size=200"
    options = *counting, "train.exact=true", "train.micro_batch_size=1", "train.max_steps=1"
    assert "gradients 4 " in train(tmp_path, 1, *options).ok().stdout
