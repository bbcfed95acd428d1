"""Which samples make each step: at any size, from chunks, and in mixtures."""

import logging
import tracemalloc
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from data.shards import FORMATS, number, write_shards
from hypothesis import given
from hypothesis import strategies as st
from inprocess import batches_of
from torch.utils.data import ConcatDataset, Subset

from muster.data import Mixture, Records
from muster.data.formats.parquet import Parquet
from muster.engine import InputError, Task
from muster.engine.batches import split_evenly
from muster.engine.checkpoint.upgrade import upgrade
from muster.engine.parts.seeds import seed_of
from muster.engine.reading.identity import identify, require_unchanged
from muster.engine.reading.orders import ChunkOrder, Chunks, KeyedOrder
from muster.engine.reading.sources import read


def make(data, size, steps=1000, seed=0, rank=0, ranks=1, **options):
    def split(size, lengths):
        return [split_evenly(range(size), ranks)[rank]]

    task = Task()
    task.collate = list
    return batches_of(task, data, split, seed, batch_size=size, max_steps=steps, **options)


def batches(one, steps):
    return [one.fetch(done).micro_batches[0].data for done in steps]


def joined(lists):
    return [item for one in lists for item in one]


def shuffled_table(length, epoch):
    return np.random.RandomState(seed_of(0, "order", epoch) >> 32).permutation(length).tolist()


@pytest.mark.parametrize("length", [100, 256, 70_000])
def test_an_ordinary_dataset_is_shuffled_in_a_table(length):
    steps_per_epoch = -(-length // 50)
    found = batches(make(range(length), 50), [0, steps_per_epoch + 1])
    assert found == [shuffled_table(length, 0)[:50], shuffled_table(length, 1)[50:100]]


def test_a_run_that_began_with_a_table_keeps_it_at_any_size(monkeypatch):
    monkeypatch.setattr("muster.engine.batches.LONGEST_TABLE", 10)
    for loop, keeps_table in [({}, True), ({"keyed_order": True}, False)]:
        keyed = upgrade({"loop": loop})["loop"]["keyed_order"]
        (batch,) = batches(make(range(50), 50, keyed=keyed), [0])
        assert (batch == shuffled_table(50, 0)) == keeps_table


@given(st.integers(1, 3000), st.integers(0, 9))
def test_the_keyed_order_is_a_permutation(length, seed):
    assert sorted(KeyedOrder(length, seed).indices(0, length)) == list(range(length))


def test_ten_billion_samples_take_no_memory_and_are_well_shuffled():
    tracemalloc.start()
    first, late = batches(make(range(10**10), 2000), [0, 4_500_000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6
    for batch in (first, late):
        for digits in (np.array(batch) // 10**9, np.array(batch) % 10, np.diff(batch) % 10):
            assert np.bincount(digits) == pytest.approx([200] * 10, abs=60)
    assert len({*first, *late}) == 4000


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 5)), min_size=1, max_size=40),
    st.integers(1, 40),
    st.floats(0.1, 20),
    st.data(),
)
def test_the_chunk_order_is_a_permutation_that_starts_anywhere(chunks, window, batch_size, data):
    lengths, shards = np.array(chunks).T
    length = lengths.sum()

    def order():
        return ChunkOrder(Chunks(lengths, shards, window), batch_size, 3, "key")

    whole = order().indices(0, length)
    assert sorted(whole) == list(range(length))
    start = data.draw(st.integers(0, length))
    assert order().indices(start, length) == whole[start:]


@pytest.mark.parametrize("kind", FORMATS)
def test_each_batch_mixes_shards_and_each_epoch_has_its_own_order(tmp_path, kind):
    records = Records(write_shards(tmp_path, kind, [320] * 6), number)
    found = batches(make(records, 32), range(120))
    first, second = joined(found[:60]), joined(found[60:])
    assert sorted(first) == sorted(second) == list(range(1920))
    assert first != second
    assert min(len({n // 320 for n in batch}) for batch in found) >= 4
    within_a_shard = [n for n in first if n < 320]
    assert np.mean(np.diff(within_a_shard) == 1) < 0.05


def test_what_decode_draws_does_not_depend_on_the_ranks(tmp_path):
    class Noisy(Records):
        def __getitem__(self, index):
            return np.random.rand()

    files = write_shards(tmp_path, "jsonl", [8])
    for data in (Records(files, lambda record: np.random.rand()), Noisy(files)):
        halves = [batches(make(data, 8, rank=rank, ranks=2), [0])[0] for rank in range(2)]
        assert batches(make(data, 8), [0]) == [joined(halves)]


class Doubled:
    """A user's own dataset around Records."""

    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return 2 * self.records[index]


@pytest.fixture
def row_groups(tmp_path, monkeypatch):
    """The glob of 200 row groups, more than fit in memory, and a list that gains each one read."""
    loads = []
    load = Parquet.load
    monkeypatch.setattr(Parquet, "load", lambda *args: loads.append(args) or load(*args))
    return write_shards(tmp_path, "parquet", [1000] * 10), loads


@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (2, 4), (3, 2)])
def test_a_row_group_is_read_about_once_by_all_ranks_and_workers(row_groups, ranks, workers):
    files, loads = row_groups
    found = []
    for rank in range(ranks):
        for worker in range(workers):
            one = make(Records(files, number), 100, rank=rank, ranks=ranks)
            found += joined(batches(one, range(worker, 100, workers)))
    assert sorted(found) == list(range(10_000))
    assert 200 <= len(loads) <= 230


@pytest.mark.parametrize(
    "wrap",
    [
        Doubled,
        lambda records: Subset(records, range(9_999, 0, -3)),
        lambda records: Subset(Doubled(Subset(records, range(500, 10_000))), range(0, 9_000, 2)),
        lambda records: ConcatDataset([Subset(records, range(9_000)), Subset(records, [-1, -2])]),
    ],
    ids=["own", "Subset", "nested", "ConcatDataset"],
)
def test_records_inside_another_dataset_are_still_read_in_chunks(row_groups, wrap):
    files, loads = row_groups
    data = wrap(Records(files, number))
    found = joined(batches(make(data, 100), range(-(-len(data) // 100))))
    assert len(loads) <= 200
    assert sorted(found) == sorted(data[index] for index in range(len(data)))
    assert len(identify(data)["shards"]) == 10


def test_parts_of_one_dataset_in_a_mixture_do_not_push_out_each_others_chunks(row_groups):
    files, loads = row_groups
    records = Records(files, number)
    halves = {"a": Subset(records, range(5_000)), "b": Subset(records, range(5_000, 10_000))}
    assert sorted(joined(batches(make(Mixture(halves), 100), range(100)))) == list(range(10_000))
    assert len(loads) == 200


def named(name, length):
    return [(name, index) for index in range(length)]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=6), st.integers(1, 40))
def test_a_mixture_holds_each_share_and_reads_each_source_whole(weights, size):
    weights = {f"s{place}": weight / 10 for place, weight in enumerate(weights)}
    shares = {name: Fraction(str(weight)) for name, weight in weights.items()}
    shares = {name: share / sum(shares.values()) for name, share in shares.items()}
    one = make(Mixture({name: named(name, 7) for name in weights}, weights), size)
    found = batches(one, range(12))
    spans = [found[step : step + 1] for step in range(12)] + [found[:n] for n in range(2, 13)]
    for span in spans:
        counts = Counter(name for name, _ in joined(span))
        assert counts.total() == size * len(span)
        due = {name: share * counts.total() for name, share in shares.items()}
        all_whole = all(count.denominator == 1 for count in due.values())
        for name, share in shares.items():
            assert abs(counts[name] - due[name]) < len(weights)
            if all_whole or (share * size).denominator == 1:
                assert counts[name] == due[name]
    for name in weights:
        indices = [index for source, index in joined(found) if source == name]
        for start in range(0, len(indices), 7):
            assert len(set(indices[start : start + 7])) == len(indices[start : start + 7])
    assert batches(make(Mixture({n: named(n, 7) for n in weights}, weights), size), [9]) == [
        found[9]
    ]


def test_a_mixture_tells_its_epochs_and_names_its_samples(caplog):
    caplog.set_level(logging.INFO)
    inner = Mixture({"a": named("a", 10), "b": named("b", 30)})
    parts = {"small": inner, "huge": range(10**10), "unused": []}
    one = make(Mixture(parts, {"small": 1, "huge": 1, "unused": 0}), 8, steps=25)
    assert "small/a: 12.5% of the mixture, 2.50 epochs of its 10 samples" in caplog.text
    draws = one.draws(10**9)
    labels = [draw.name.label for draw in draws]
    (batch,) = batches(one, [10**9])
    assert read(draws) == batch
    for label, sample in zip(labels, batch, strict=True):
        huge = isinstance(sample, int)
        assert label == (f"{sample} of huge" if huge else f"{sample[1]} of small/{sample[0]}")


@pytest.mark.parametrize(
    ("parts", "weights", "words"),
    [
        ([[1], [2]], None, "datasets by name"),
        ({"a": iter([1])}, None, "part a is a list_iterator"),
        ({"a": [1]}, {"b": 1}, "one weight for each"),
        ({"a": [1]}, {"a": -1}, "weight of a is -1"),
        ({"a": [1]}, {"a": float("nan")}, "weight of a is nan"),
        ({"a": [1]}, {"a": "1"}, "weight of a is '1'"),
        ({"a": [1]}, {"a": 0}, "Every weight"),
        ({"a": []}, {"a": 1}, "part a is empty"),
    ],
)
def test_a_bad_mixture_is_refused(parts, weights, words):
    with pytest.raises(InputError, match=words):
        Mixture(parts, weights)


def test_a_mixture_needs_a_length_and_must_not_be_wrapped():
    mixture = Mixture({"a": [1, 2], "b": [3]})
    assert list(mixture) == [1, 2, 3]
    with pytest.raises(InputError, match=r"Set train\.max_steps"):
        make(mixture, 2, steps=None)
    with pytest.raises(InputError, match="inside a Doubled would lose its weights"):
        make(Doubled(mixture), 2)


def test_a_resume_names_a_part_whose_share_or_length_has_changed():
    saved = identify(Mixture({"a": [1, 2], "b": [3]}, {"a": 1, "b": 3}))
    require_unchanged(identify(Mixture({"b": [3], "a": [1, 2]}, {"b": 0.75, "a": 0.25})), saved)
    with pytest.raises(InputError, match=r"part a had .* share of 1/4, and now .* share of 1/2"):
        require_unchanged(identify(Mixture({"a": [1, 2], "b": [3]}, {"a": 1, "b": 1})), saved)
    with pytest.raises(InputError, match="part a had 2 samples"):
        require_unchanged(identify(Mixture({"a": [1], "b": [2, 3]}, {"a": 1, "b": 3})), saved)
