"""lengths(data) changes only how a batch is split."""

import itertools
import random

import pytest
import torch
from engine.toys import assert_close, assert_identical
from hypothesis import given
from hypothesis import strategies as st
from inprocess import batches_of

import support
from muster.engine import InputError, Shards, Task
from muster.engine.reading.lengths import Limits, balanced_lanes
from support import local, result
from tasks import ragged

FREE = Limits(1, None, None, False)


def train(folder, ranks, kind, *more):
    keys = "task=ragged", f"task._target_=ragged.{kind}", *local(ranks), *more
    return support.train(folder, *keys, env={"PASSES": f"{folder}.passes"})


def sums(lengths, lanes):
    return [sum(lengths[row] for part in lane for row in part) for lane in lanes]


@given(
    st.lists(st.integers(0, 300) | st.floats(0, 50), min_size=1, max_size=40).map(tuple),
    st.integers(1, 9),
    st.builds(
        Limits,
        st.integers(1, 2),
        st.none() | st.integers(1, 5),
        st.none() | st.integers(1, 500),
        st.booleans(),
    ),
    st.booleans(),
)
def test_each_sample_is_in_one_micro_batch_within_the_limits(lengths, count, limits, by_halves):
    count = min(count, len(lengths))
    lanes = balanced_lanes(lengths, count, limits, by_halves)
    parts = [part for lane in lanes for part in lane]
    assert len(lanes) == count
    assert all(sum(map(len, lane)) >= min(limits.fewest, len(lengths) // count) for lane in lanes)
    assert sorted(row for part in parts for row in part) == list(range(len(lengths)))
    for part in parts:
        own = [lengths[row] for row in part]
        size = max(own) * len(own) if limits.pads else sum(own)
        assert 0 < len(part) <= (limits.most or 99)
        assert len(part) == 1 or size <= (limits.tokens or 1e9) + 1e-6


def test_the_busiest_rank_is_within_a_twentieth_of_the_best_split():
    draw = random.Random(0)
    for ranks, size in [(2, 6), (2, 10), (3, 7)] * 12:
        lengths = tuple(round(draw.lognormvariate(5, 0.7)) for _ in range(size))
        best = min(
            max(
                sum(n for n, owner in zip(lengths, owners, strict=True) if owner == r)
                for r in range(ranks)
            )
            for owners in itertools.product(range(ranks), repeat=size)
        )
        assert max(sums(lengths, balanced_lanes(lengths, ranks, FREE))) <= 1.05 * best
    for ranks, size in [(8, 40), (64, 512), (1024, 8192)]:
        lengths = tuple(draw.randint(30, 600) for _ in range(size))
        assert (
            max(sums(lengths, balanced_lanes(lengths, ranks, FREE))) <= 1.05 * sum(lengths) / ranks
        )


def test_exact_modes_lanes_are_even_for_two_ranks_and_for_four():
    draw = random.Random(0)
    for _ in range(20):
        lengths = tuple(draw.randint(30, 600) for _ in range(24))
        lanes = sums(lengths, balanced_lanes(lengths, 8, FREE, by_halves=True))
        for each in (4, 2):
            busiest = max(sum(lanes[start : start + each]) for start in range(0, 8, each))
            assert busiest <= 1.05 * sum(lengths) * each / 8


@pytest.mark.parametrize(
    ("lengths", "words"),
    [([1, 2], "each of the 3 samples"), ([1, -2, 3], "-2 for sample 1"), (["a"] * 3, "one number")],
)
def test_bad_lengths_are_named(lengths, words):
    task = type("Own", (Task,), {"lengths": lambda self, data: lengths})()
    with pytest.raises(InputError, match=words):
        batches_of(task, [1, 2, 3])


def test_a_limit_on_tokens_needs_lengths():
    with pytest.raises(InputError, match=r"lengths\(data\)"):
        batches_of(Task(), [1, 2, 3], micro_batch_tokens=5)
    with pytest.raises(InputError, match="A stream has no lengths"):
        batches_of(Task(), Shards([[1]], iter), micro_batch_tokens=5, max_steps=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "order", "more"),
    [
        ("Ragged", "shuffled", ["train.strategy=fsdp", "task.pads=true"]),
        ("Ragged", "mixture", ["train.workers=1"]),
        ("Sampled", "shuffled", ["train.micro_batch_size=2"]),
        ("Neighbours", "shuffled", []),
        ("Neighbours", "shuffled", ["train.strategy=fsdp"]),
    ],
)
def test_the_result_is_that_of_one_pass_without_lengths(tmp_path, kind, order, more):
    plain = train(tmp_path / "plain", 1, f"Plain{kind}", f"task.order={order}")
    train(
        tmp_path / "run", 3, kind, f"task.order={order}", "train.micro_batch_tokens=110", *more
    ).ok()
    plain.ok()
    assert_close(tmp_path / "run", tmp_path / "plain")
    assert result(tmp_path / "run")["metrics"] == pytest.approx(
        result(tmp_path / "plain")["metrics"], 1e-4
    )
    if passes := support.lines(tmp_path / "run.passes"):
        assert all(sum(lengths) <= 110 or len(lengths) == 1 for _, lengths in passes)
    if order == "mixture":
        work = [sum(sum(lengths) for who, lengths in passes if who == rank) for rank in range(3)]
        assert max(work) <= 1.02 * sum(work) / 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Sampled", "Neighbours"])
def test_exact_mode_keeps_its_bits_on_any_ranks(tmp_path, kind):
    keys = kind, "train.exact=true", "train.micro_batch_tokens=110"
    for process in [train(tmp_path / f"{ranks}", ranks, *keys) for ranks in (1, 3)]:
        process.ok()
    assert_identical(tmp_path / "1", tmp_path / "3")


@pytest.mark.slow
def test_evaluation_batches_like_lengths_and_keeps_the_order(tmp_path):
    support.evaluate(tmp_path / "e", "task=ragged", *local(2), "eval.limit=20").ok()
    predictions = support.lines(tmp_path / "e/predictions.jsonl")
    lengths = [len(x) for x in ragged.sequences(21, seed=1)[:20]]
    assert [(one["id"], one["length"]) for one in predictions] == list(enumerate(lengths))
    assert {one["longest"] for one in predictions} == set(sorted(lengths, reverse=True)[::3])


@pytest.mark.slow
def test_a_term_with_a_count_is_logged_over_that(tmp_path):
    keys = "train.batch_size=48", "optim.lr=0", "train.micro_batch_tokens=200"
    train(tmp_path / "run", 3, "Ragged", *keys).ok()
    model = ragged.network()
    model.load_state_dict(
        pytest.importorskip("safetensors.torch").load_file(tmp_path / "run/model.safetensors")
    )
    x = torch.cat(ragged.sequences())
    far = (model(x) - x.flip(1)).square().sum(1)[x[:, 0] > 1].mean().item()
    line = support.lines(tmp_path / "run/metrics.jsonl")[0]
    assert line["train/far"] == pytest.approx(far, 1e-5)
    assert line["train/never"] is None
    assert line["train/rows"] == pytest.approx(48 / len(x))


@pytest.mark.slow
def test_frozen_models_are_the_same_everywhere_and_stored_nowhere(tmp_path):
    train(tmp_path / "first", 1, "Ragged").ok()
    keys = "Distilled", f"train.init_from={tmp_path}/first", "train.ema=0.5"
    train(tmp_path / "whole", 1, *keys).ok()
    train(tmp_path / "run", 2, *keys, "train.max_steps=2").ok()
    train(tmp_path / "run", 3, *keys, "train.strategy=fsdp", "train.micro_batch_tokens=150").ok()
    assert_close(tmp_path / "run", tmp_path / "whole")
    assert support.weights(tmp_path / "run").keys() == support.weights(tmp_path / "first").keys()
    expected = pytest.approx(result(tmp_path / "whole")["metrics"], 1e-4)
    assert result(tmp_path / "run")["metrics"] == expected
    for name, more in ("a", ["eval.strategy=fsdp", *local(2)]), ("b", ["seed=5"]):
        support.evaluate(tmp_path / name, f"checkpoint={tmp_path}/run", *more).ok()
        assert result(tmp_path / name)["metrics"] == expected
    train(tmp_path / "mixed", 2, *keys, "train.strategy=fsdp", "eval.strategy=ddp").ok()
    assert result(tmp_path / "mixed")["metrics"] == expected


@pytest.mark.slow
def test_the_remedy_for_generating_under_fsdp_works(tmp_path):
    keys = 2, "Generating", "train.strategy=fsdp", "train.batch_size=6"
    train(tmp_path / "a", *keys).wait(60).fails("once for a whole micro-batch, with synced_gpus")
    train(tmp_path / "b", *keys, "task.order=together").ok()
