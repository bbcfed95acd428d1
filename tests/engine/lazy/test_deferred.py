"""A constructor's weights stay deferred, and get the values that one rank gives them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.init import trunc_normal_

from muster.engine import Task
from muster.engine.lazy import building
from muster.engine.lazy.deferred import read, source_of


class Deferring(Task):
    deferred_init = True


def built(factory, in_shards):
    torch.manual_seed(0)
    return building.construct(Deferring(), factory, in_shards)


def linear_with(initialize):
    layer = nn.Linear(20, 30, bias=False)
    initialize(layer.weight)
    return layer


# Each with whether its weight stays deferred
FACTORIES = {
    "trunc_normal": (lambda: linear_with(lambda w: trunc_normal_(w, 0, 1, -1, 1)), True),
    "through data": (lambda: linear_with(lambda w: trunc_normal_(w.data, std=0.02).mul_(2)), True),
    "xavier": (lambda: linear_with(nn.init.xavier_normal_), True),
    "constant": (lambda: linear_with(lambda w: nn.init.constant_(w, 3)), True),
    "copied and cast": (lambda: copy.deepcopy(nn.Linear(20, 30)).to(torch.bfloat16), True),
    "orthogonal": (lambda: linear_with(nn.init.orthogonal_), False),
    "padded": (lambda: nn.Embedding(30, 20, padding_idx=8), False),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_its_rows_are_those_of_the_whole_weight(name):
    factory, stays_deferred = FACTORIES[name]
    whole, deferred = built(factory, False).weight, built(factory, True).weight
    assert bool(source_of(deferred)) == stays_deferred
    assert read(deferred, range(7, 19)).equal(whole[7:19])


def test_layers_draw_different_values():
    def factory():
        return nn.Sequential(*(linear_with(trunc_normal_) for _ in range(2)))

    first, second = (read(layer.weight) for layer in built(factory, True))
    assert 0.8 < first.std() < 0.95 and 1.2 < (first - second).std() < 1.35


def test_a_large_model_that_was_built_whole_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(building, "MUCH_MEMORY", 1000)
    built(lambda: nn.Linear(20, 30), True)
    assert not caplog.text
    building.construct(Task(), lambda: nn.Linear(20, 30), True)
    assert "whole, such as weight" in caplog.text
