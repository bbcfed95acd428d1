"""Each private name of torch that the engine uses still does what the engine expects."""

import re

import torch
from torch import nn
from torch.utils.data import DataLoader, get_worker_info

from muster.engine.parts import private
from support import ROOT


def test_no_other_module_of_the_engine_uses_one():
    for file in (ROOT / "src" / "engine").rglob("*.py"):
        if file.name not in ("private.py", "unpickling.py"):  # Those are part of a file format.
            assert not re.findall(r"\b(?:torch|td|nn)(?:\.\w+)*\._[a-z]\w+", file.read_text()), file


def test_operations_on_lists():
    tensors = [torch.ones(2)]
    private.add_each_(tensors, [torch.ones(2)])
    private.multiply_each_(tensors, torch.tensor(2.0))
    private.lerp_each_(tensors, [torch.zeros(2)], 0.25)
    assert tensors[0].tolist() == [3, 3]
    private.zero_each_(tensors)
    assert tensors[0].tolist() == [0, 0]
    before = private.versions(tensors)
    private.copy_each_(tensors, [torch.ones(2)])
    assert tensors[0].tolist() == [1, 1] and private.versions(tensors) != before


def test_buffers():
    module = nn.Module()
    module.register_buffer("absent", None, persistent=False)
    assert private.own_buffers(module) == {"absent": None}
    assert private.unsaved_buffer_names(module) == {"absent"}


def test_hooks_that_were_taken_are_not_called_and_can_be_removed():
    parameter, called = nn.Parameter(torch.ones(())), []
    handle = parameter.register_hook(called.append)
    parameter.register_post_accumulate_grad_hook(called.append)
    taken = private.take_gradient_hooks(parameter), private.take_accumulation_hooks(parameter)
    parameter.backward()
    handle.remove()
    assert (called, list(map(len, taken))) == ([], [0, 1])


def test_loader_workers():
    loader = DataLoader(
        [0],
        num_workers=1,
        collate_fn=lambda _: get_worker_info() is None,
        worker_init_fn=lambda _: private.hide_worker_info(),
        multiprocessing_context="fork",
    )
    iterator = iter(loader)
    assert next(iterator)
    private.kill_workers(iterator)


def test_a_tensor_without_storage_passes_every_operator_on():
    class Hollow(torch.Tensor):
        __torch_function__ = private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append((func, len(private.viewed_or_written(func, args, kwargs or {}))))
            return args[0] if func is torch.ops.aten.detach.default else torch.ones(2)

    seen = []
    hollow = private.tensor_without_storage(Hollow, torch.ones(2), "cpu")
    hollow.double()
    hollow.zero_()
    assert seen == [(private.to_copy, 0), (torch.ops.aten.zero_.default, 1)]
    assert private.map_only(Hollow, len, {"a": [hollow, "b"]}) == {"a": [2, "b"]}
    setattr(hollow, private.PARAMETER_MARK, True)
    assert isinstance(hollow, nn.Parameter)


def test_hooks_are_handed_over():
    module, old, called = nn.Module(), nn.Parameter(torch.ones(())), []
    module.weight = nn.Parameter(torch.ones(()))
    old.register_hook(called.append)
    old.register_post_accumulate_grad_hook(called.append)
    private.hand_over_hooks(old, private.own_parameters(module)["weight"])
    module.weight.backward()
    assert len(called) == 2


def test_trunc_normal_is_wrapped_only_inside():
    with private.wrapping_trunc_normal(lambda fill, tensor, *numbers, generator: numbers):
        assert nn.init.trunc_normal_(torch.empty(3), std=5) == (0, 5, -2, 2)
    assert nn.init.trunc_normal_(torch.empty(3), std=5).abs().max() <= 2
