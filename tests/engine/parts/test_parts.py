"""The engine's small pieces, in this process."""

import copy
import json
import math
import weakref
from collections import Counter, UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from muster.engine import (
    InputError,
    LossMeter,
    Task,
    cosine_lr_schedule,
    count_parameters,
    warmup_lr_schedule,
)
from muster.engine.batches import split_to_fit
from muster.engine.checkpoint.tensorfile import decode, encode
from muster.engine.config import ScheduleConfig
from muster.engine.parts.model import recompute_activations
from muster.engine.parts.progress import describe
from muster.engine.parts.schedules import lr_factor
from muster.engine.reading.transfer import to_device


def test_the_meter_keeps_the_last_floats_and_no_graph():
    meter = LossMeter(maxlen=2)
    assert (meter.val, len(meter), repr(meter)) == (0, 0, "0.0")
    loss = torch.ones((), requires_grad=True) * 5
    alive = weakref.ref(loss)
    for value in (100, 2.0, loss):
        meter.update(value)
    del loss, value
    assert (meter.val, len(meter), alive()) == (3.5, 2, None)


def test_only_trained_parameters_count_and_tied_ones_once():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    assert count_parameters(model) == 12


@pytest.mark.parametrize(
    ("schedule", "step", "length", "rate"),
    [
        (cosine_lr_schedule, 0, 10, 1.0),
        (cosine_lr_schedule, 2, 6, 0.8),
        (cosine_lr_schedule, 15, 10, 0.2),
        (cosine_lr_schedule, 0, 0, 0.2),
        (warmup_lr_schedule, 1, 4, 0.8),
        (warmup_lr_schedule, 9, 4, 0.2),
        (warmup_lr_schedule, 0, 0, 0.2),
    ],
)
def test_schedules_hold_their_last_value(schedule, step, length, rate):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    schedule(optimizer, step, length, 1.0, 0.2)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (("constant", 4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (("linear", 0, 0.2), [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (("cosine", 1), [1, 1, 0.75, 0.25, 0, 0]),
    ],
)
def test_the_loops_schedule(schedule, factors):
    made = [lr_factor(ScheduleConfig(*schedule), done, 4) for done in range(6)]
    assert made == pytest.approx(factors)


@given(size=st.integers(1, 200), most=st.integers(1, 50))
def test_micro_batches_are_few_even_and_within_their_limit(size, most):
    parts = split_to_fit(range(size), most)
    assert [index for part in parts for index in part] == list(range(size))
    assert len(parts) == math.ceil(size / most)
    assert len(parts[-1]) + 1 >= len(parts[0]) <= most


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
keys = st.integers() | st.text() | st.sampled_from(["__tensor__", "__tuple__", "a", "a/a", "1", 1])


@given(
    st.recursive(
        leaves | st.lists(st.integers(0, 9), max_size=3).map(torch.tensor),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
        max_leaves=10,
    )
)
def test_state_survives_json(state):
    tensors = {}
    text = json.dumps(encode(state, lambda key, tensor: (tensors.setdefault(key, tensor), key)[1]))
    assert repr(decode(json.loads(text), tensors.get)) == repr(state)


def test_state_that_json_cannot_hold_is_named():
    with pytest.raises(InputError, match="task/seen, of type object"):
        encode({"task": {"seen": object()}}, None)


def test_every_tensor_of_a_batch_is_moved():
    @dataclass(frozen=True)
    class Record:
        boxes: torch.Tensor

    pair, one = namedtuple("Pair", "left right"), torch.ones(1)
    batch = UserDict(pair=pair(one, "text"), records=[Record(one)], nested={"a": (one, None)})
    moved = to_device(batch, torch.device("meta"))
    assert moved["pair"].left.is_meta and moved["records"][0].boxes.is_meta
    assert moved["nested"]["a"][0].is_meta and moved["pair"].right == "text"
    assert batch["pair"].left is batch["records"][0].boxes is one


def test_moving_takes_slots_and_adds_to_no_counter():
    @dataclass(frozen=True, slots=True)
    class Record:
        boxes: torch.Tensor
        words: Counter

    moved = to_device(Record(torch.ones(1), Counter(a=2)), torch.device("meta"))
    assert moved.boxes.is_meta and moved.words == {"a": 2}


def test_the_default_blocks_are_the_layers_that_can_be_called():
    a, b, c = (nn.Linear(1, 1) for _ in range(3))
    stage = nn.Sequential(c, nn.ReLU())
    model = nn.ModuleDict({"layers": nn.ModuleList([nn.ModuleList([a, b]), stage, nn.ReLU(), a])})
    assert Task().blocks(model) == [a, b, stage]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_recomputation_counts_a_batch_once(compiled):
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh()))
    plain, inputs = copy.deepcopy(model), torch.randn(4, 2)
    recompute_activations(list(model))
    for one in (torch.compile(model, backend="aot_eager") if compiled else model, plain):
        one(inputs).sum().backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(model[0][1].weight.grad, plain[0][1].weight.grad)


def test_a_line_shows_only_the_first_metrics():
    assert describe({"loss": 1 / 3, "samples": 12345}) == "loss 0.3333  samples 12345"
    assert describe({f"m{n}": n for n in range(80)}).endswith("m11 11  and 68 more")
