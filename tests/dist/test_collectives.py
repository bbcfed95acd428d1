"""Functions that are not tests run on every rank, through `bodies`."""

import gc
import os
import threading
import time
from collections import OrderedDict
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as td

from dist import bodies
from muster import dist
from muster.dist import wire, workqueue


def on_ranks(*world_sizes):
    """Makes a test of a function, which runs inside `dist.init()`."""

    def decorate(body):
        @pytest.mark.parametrize("world_size", world_sizes)
        def test(world_size):
            bodies.run(world_size, joined, body.__name__)

        test.body = body
        return test

    return decorate


def joined(name):
    with dist.init() as context:
        globals()[name].body(context.rank, context.world_size)


def refused(words, function, *args):
    """Checks that the call raises here, and that the group still works."""
    with pytest.raises(ValueError, match=words):
        function(*args)
    assert dist.reduce_dict({"ranks": 1}, average=False) == {"ranks": dist.get_world_size()}


def collects(part, size, expected, indices=None):
    assert dist.collect_results(part, size, indices) == (None if dist.get_rank() else expected)


@on_ranks(2)
def test_collecting_keeps_the_order(rank, world_size):
    collects([["a", None, "e"], ["b", "d", "a"]][rank], 5, ["a", "b", None, "d", "e"])
    collects([[0, 2], [1]][rank], 3, [0, 1, 2])
    collects([["only"], []][rank], 1, ["only"])
    collects([], 0, [])
    collects(iter(["abc", "de"][rank]), 5, list("abcde"), torch.arange(5).split(3)[rank])
    for call in range(20):
        collects([call], 2, [call, call])
    assert gc.isenabled()


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@on_ranks(3)
def test_bad_results_raise_on_every_rank(rank, world_size):
    collect = dist.collect_results
    refused("rank 0, rank 1: it has 1 results, but its part of size 5", collect, [rank], 5)
    for bad in range(3):
        part = [threading.Lock() if rank == bad else 0]
        refused(f"rank {bad}: .*cannot pickle '_thread.lock'", collect, part, 3)
    refused("rank 2's results cannot be unpickled", collect, [Unloadable() if rank == 2 else 0], 3)
    refused("rank 1: .*NoneType", collect, None if rank == 1 else [0], 3)
    refused("rank 1: .*'str'", collect, [0], "3" if rank == 1 else 3)
    refused("size is -1", collect, [], -1)
    refused(r"rank 2: collect_results\(size=2", collect, [0], 2 if rank == 2 else 3)
    refused("rank 1: .*indices=True", collect, [0], 3, [1] if rank == 1 else None)
    refused(r"1 of 4 results are missing, at \[3\]", collect, [0], 4, [rank])
    refused(r"rank 2: the indices \[2\] lie outside", collect, [0], 2, [rank])
    refused("1 results but 2 indices", collect, [0], 3, [0, 1])
    assert gc.isenabled()


def tensors(rank):
    big = torch.arange(600_000.0).view(600, 1000) + rank
    return [
        *(big, big.T, big[3], big[:, 3], big[0, 0], big[:0], big[:1].expand(9, -1), big > 7),
        *(big.bfloat16(), big.long()[1:], torch.complex(big, big).conj(), big[:2].to_sparse()),
        torch.ones(3, requires_grad=True) * rank,
        torch.nn.Parameter(big[1]),
    ]


def arrays(rank):
    big = np.arange(20_000).reshape(100, 200) + rank
    return [big, big.T, big[::2], big[0], np.broadcast_to(big, (2, 100, 200)), big.astype(object)]


@on_ranks(2)
def test_tensors_and_arrays_arrive_equal_and_writable(rank, world_size):
    mine = tensors(rank)
    results = dist.collect_results([(mine, arrays(rank))], 2)
    mine[0].resize_(700_000)
    for source, (got_tensors, got_arrays) in enumerate(results or []):
        for got, sent in zip(got_tensors, tensors(source), strict=True):
            torch.testing.assert_close(got, sent, rtol=0, atol=0)
            assert type(got) is type(sent) and got.grad_fn is None
        for got, sent in zip(got_arrays, arrays(source), strict=True):
            np.testing.assert_array_equal(got, sent, strict=True)
        got_tensors[0] += 1
        got_arrays[0] += 1


@on_ranks(2)
def test_torchs_modes_do_not_matter(rank, world_size):
    with torch.device("meta"), torch.inference_mode():
        collects([rank], 2, [0, 1])
        assert dist.reduce_dict({"a": rank}) == {"a": 0.5} and dist.all_gather(rank) == [0, 1]


@on_ranks(2)
def test_many_results_leave_the_garbage_collector_on(rank, world_size):
    collects([[rank] for _ in range(20_000)], 40_000, [[0], [1]] * 20_000)
    assert gc.isenabled()


@on_ranks(3)
def test_reducing(rank, world_size):
    assert dist.reduce_dict({"a": rank + 1}) == {"a": 2.0}
    assert dist.reduce_dict({"a": [0, 1.5, 0][rank]}, average=False) == {"a": 1.5}
    assert dist.reduce_dict({"a": 16777217 * (rank < 2)}, average=False) == {"a": 33554434}
    assert dist.reduce_dict({}) == {}
    kinds = {"a": torch.tensor(1.0, requires_grad=True), "b": torch.tensor([2]), 3: np.float32(3)}
    kinds = OrderedDict(reversed(kinds.items())) if rank else kinds
    reduced = dist.reduce_dict(kinds)
    assert reduced == {"a": 1, "b": 2, 3: 3} and list(reduced) == list(kinds)
    assert all(type(value) is float for value in reduced.values())
    odd = dist.reduce_dict({"nan": [0, float("nan"), 0][rank], "inf": float("inf"), "one": True})
    assert str(odd) == "{'nan': nan, 'inf': inf, 'one': 1.0}"


@on_ranks(3)
def test_bad_numbers_raise_on_every_rank(rank, world_size):
    keys = ["loss", "lr"] if rank == 1 else ["acc", "loss"]
    words = r"rank 0, rank 2: .*'acc', 'loss'.*rank 1: .*'loss', 'lr'"
    refused(words, dist.reduce_dict, dict.fromkeys(keys, 1))
    refused("rank 0: .*keys=..,", dist.reduce_dict, dict.fromkeys(range(100 * rank), 1))
    for value in ("1", None, [1], torch.ones(2), 1j):
        refused("rank 2: .*'a'", dist.reduce_dict, {"a": value if rank == 2 else 1})
    refused("rank 0: needs a dict", dist.reduce_dict, {"a": 1} if rank else [1])
    refused("average=False", dist.reduce_dict, {"a": 1}, rank == 0)


@on_ranks(11)
def test_ranks_beyond_the_first_level_of_the_tree(rank, world_size):
    assert dist.reduce_dict({"a": 2**rank}, average=False) == {"a": 2**11 - 1}
    refused("rank 10: .*'b'", dist.reduce_dict, {"b" if rank == 10 else "a": 1})


@on_ranks(3)
def test_sharing_objects(rank, world_size):
    for src in range(3):
        got = dist.broadcast_object({"from": torch.full((50_000,), rank)}, src)
        assert got["from"].eq(src).all()
    assert dist.broadcast_object(None if rank == 0 else 1) is None
    for size in range(wire.HEAD_BYTES - 30, wire.HEAD_BYTES - 20):  # pickles that just fit, or not
        assert dist.broadcast_object(b"x" * size) == b"x" * size
    assert dist.all_gather({rank}) == [{0}, {1}, {2}]
    refused("rank 0: the object cannot be pickled", dist.broadcast_object, threading.Lock())
    refused("rank 1: .*pickled", dist.all_gather, threading.Lock() if rank == 1 else 0)
    refused("there is no rank 3", dist.broadcast_object, 0, 3)
    refused(r"rank 2: broadcast_object\(src=2\)", dist.broadcast_object, 0, rank)

    dist.require_same("config", {"lr": 1})
    config = {"seed": 0, "lr": rank // 2} | ({"extra": 1} if rank else {})
    words = r"config: extra \(rank 0: absent; .*, lr \(rank 0, rank 1: 0; rank 2: 1\)\. Give"
    refused(words, dist.require_same, "config", config)


@on_ranks(3)
def test_groups(rank, world_size):
    assert dist.is_distributed() and dist.get_default_group() is td.group.WORLD
    assert dist.get_dist_info() == (dist.get_rank(), dist.get_world_size()) == (rank, 3)
    assert dist.master_only(lambda word: word)("ran") == (None if rank else "ran")
    pair = td.new_group([1, 2])
    assert dist.get_dist_info(pair) == [(-1, -1), (0, 2), (1, 2)][rank]
    assert dist.is_main_process(pair) == (rank == 1)
    dist.barrier(pair)


@on_ranks(1, 3)
def test_a_queue_gives_out_each_number_once(rank, world_size):
    for size in (0, 2, 40, 401):
        consumed = []
        queue = dist.WorkQueue(size, consumed.append)
        for number in queue:
            queue.put(number)
        queue.close()
        assert sorted(consumed) == ([] if rank else list(range(size)))


@on_ranks(2)
def test_a_rank_that_stalls_holds_back_no_more_than_a_chunk(rank, world_size):
    queue, mine = dist.WorkQueue(400, print), []
    numbers = iter(queue)
    if rank == 1:
        mine += islice(numbers, 20)
    dist.barrier()
    if rank == 0:
        mine += numbers
    dist.barrier()
    mine += numbers
    queue.close()
    assert rank == 0 or 20 <= len(mine) < 20 + workqueue.CHUNK
    assert sorted(chain(*dist.all_gather(mine))) == list(range(400))


def take_turns(folder):
    with dist.init() as context:
        download, late = Path(folder, "download"), Path(folder, "late")
        with dist.main_first():
            if context.rank == 0:
                time.sleep(0.3)
                download.touch()
            assert download.exists()
        if context.rank == 2:
            time.sleep(0.3)
            late.touch()
        dist.barrier()
        assert late.exists()


def test_main_first_and_barrier_hold_ranks_back(tmp_path):
    bodies.run(3, take_turns, tmp_path)


def in_a_group_of_torchs(file):
    rank = dist.detect(os.environ).rank
    td.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    collects([rank], 2, [0, 1])
    assert dist.reduce_dict({"a": rank}) == {"a": 0.5}
    assert dist.broadcast_object(rank, 1) == 1
    dist.barrier()
    dist.shutdown()
    assert not dist.is_distributed()


def test_collectives_work_in_a_group_that_torch_made(tmp_path):
    bodies.run(2, in_a_group_of_torchs, tmp_path / "store", env={"GLOO_SOCKET_IFNAME": "lo"})


def test_everything_works_without_a_group():
    assert not dist.is_distributed() and dist.get_default_group() is None
    assert dist.get_dist_info() == (0, 1) and dist.is_main_process()
    collects("abc", 2, ["a", "b"])
    collects("ab", 2, ["b", "a"], [1, 0])
    assert dist.reduce_dict({"a": torch.tensor(2)}) == {"a": 2.0}
    with dist.main_first(), dist.long_work("anything"):
        dist.barrier()
    assert dist.broadcast_object(5) == 5 and dist.all_gather(5) == [5]
    refused("it has 2 results", dist.collect_results, [1, 2], 5)
    refused("at key 'a'", dist.reduce_dict, {"a": "text"})
