"""Rank 0 draws each case and checks it. The other ranks do as it says."""

import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dist import bodies
from muster import dist

quick = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
    max_examples=40,
)
values = st.recursive(
    st.none() | st.integers() | st.text(max_size=4) | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


def take_part(order):
    name, arguments = order
    return dist.all_gather(getattr(dist, name)(*arguments[dist.get_rank()]))


def call(name, arguments):
    """What the function gives on each rank, from each rank's arguments."""
    return take_part(dist.broadcast_object((name, arguments)))


@quick
@given(st.lists(values, max_size=10), st.data())
def strided_shares(results, data):
    size = dist.get_world_size()
    parts = [results[rank::size] + data.draw(st.lists(values, max_size=1)) for rank in range(size)]
    collected = call("collect_results", [(part, len(results)) for part in parts])
    assert collected == [results] + [None] * (size - 1)


@quick
@given(st.lists(values, min_size=1, max_size=10), st.data())
def shares_in_any_order(results, data):
    places, size = range(len(results)), dist.get_world_size()
    repeats = data.draw(st.lists(st.sampled_from(places), max_size=3))
    shares = [[] for _ in range(size)]
    for index in data.draw(st.permutations([*places, *repeats])):
        data.draw(st.sampled_from(range(size)).map(shares.__getitem__)).append(index)
    arguments = [([results[index] for index in share], len(results), share) for share in shares]
    assert call("collect_results", arguments) == [results] + [None] * (size - 1)


@quick
@given(st.sampled_from([0, 1, 5, 61, 62, 63, 200]), st.booleans(), st.randoms(use_true_random=True))
def sums_and_means(count, average, random):
    def number():
        return random.choice([random.randrange(2**45), random.random() * 10 ** random.randrange(9)])

    size = dist.get_world_size()
    dicts = [{f"k{k}": number() for k in random.sample(range(count), count)} for _ in range(size)]
    reduced = call("reduce_dict", [(one, average) for one in dicts])
    sums = {key: math.fsum(one[key] for one in dicts) for key in dicts[0]}
    expected = {key: total / (size if average else 1) for key, total in sums.items()}
    assert reduced == [reduced[0]] * size
    assert reduced[0] == pytest.approx(expected, rel=1e-15)


def check_all():
    with dist.init() as context:
        if context.rank == 0:
            strided_shares()
            shares_in_any_order()
            sums_and_means()
            dist.broadcast_object(None)
        while context.rank > 0 and (order := dist.broadcast_object()):
            take_part(order)


@pytest.mark.parametrize("world_size", [1, 3])
def test_collecting_and_reducing(world_size):
    bodies.run(world_size, check_all)
