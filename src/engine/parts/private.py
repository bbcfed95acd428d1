"""Every private name of torch that the engine uses. A test fails when one of them goes."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map_only

add_each_ = torch._foreach_add_
copy_each_ = torch._foreach_copy_
divide_each_ = torch._foreach_div_
lerp_each_ = torch._foreach_lerp_
multiply_each_ = torch._foreach_mul_
zero_each_ = torch._foreach_zero_

map_only = tree_map_only
no_torch_function: Any = torch._C._disabled_torch_function_impl
to_copy = torch.ops.aten._to_copy.default
PARAMETER_MARK = "_is_param"  # the attribute that makes a subclass of Tensor an nn.Parameter

Hooks = Mapping[int, Callable[[Tensor], Any]]


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table of buffers. Unlike `named_buffers`, it lists those that are None."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters. Unlike `setattr`, it takes any tensor."""
    return module._parameters


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    """The module's buffers that were registered with `persistent=False`."""
    return module._non_persistent_buffers_set


def hooks_of(module: nn.Module) -> tuple[Any, ...]:
    """What tells the module's hooks, and a `forward` that was put on it, from other ones."""
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
    return *map(tuple, hooks), vars(module).get("forward")


def saved(node: Any, name: str, default: Any = None) -> Any:
    """An argument that a node of the autograd graph has kept."""
    return getattr(node, f"_saved_{name}", default)


def shape_of_output(node: Any, number: int) -> tuple[int, ...]:
    """The shape of a result of the operation that a node of the autograd graph stands for."""
    return tuple(node._input_metadata[number].shape)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Counts of in-place changes. They miss those made through `.data`."""
    return [tensor._version for tensor in tensors]


def take_gradient_hooks(parameter: Tensor) -> Hooks:
    """Takes the hooks of `register_hook` off a parameter. Their handles can still remove them."""
    hooks = parameter._backward_hooks
    if hooks:
        parameter._backward_hooks = OrderedDict()
    return hooks or {}


def take_accumulation_hooks(parameter: Tensor) -> Hooks:
    """The same for `register_post_accumulate_grad_hook`."""
    hooks = parameter._post_accumulate_grad_hooks
    if hooks:
        parameter._post_accumulate_grad_hooks = OrderedDict()
    return hooks or {}


def hand_over_hooks(old: Tensor, new: Tensor) -> None:
    """Gives `new` the gradient hooks of `old`."""
    if old._backward_hooks:
        new._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks


def tensor_without_storage(kind: Any, like: Tensor, device: Any) -> Any:
    """A tensor of a subclass that does all its work in `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=device
    )


def viewed_or_written(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that one of torch's operators changes, or returns a view of."""
    found: list[Any] = []
    for place, argument in enumerate(operator._schema.arguments):
        if argument.alias_info:
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            found += value if isinstance(value, list | tuple) else [value]
    return found


@contextmanager
def wrapping_trunc_normal(wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """Inside, `nn.init.trunc_normal_` calls `wrapper(fill, tensor, *numbers, generator=...)`.

    That holds however it was imported. `fill` takes the other arguments, and does the work.
    """
    fill = nn.init._no_grad_trunc_normal_
    nn.init._no_grad_trunc_normal_ = partial(wrapper, fill)
    try:
        yield
    finally:
        nn.init._no_grad_trunc_normal_ = fill


def kill_workers(iterator: Any) -> None:
    """Ends the processes behind a DataLoader's iterator, even if they block SIGTERM."""
    iterator._shutdown_workers()
    for worker in iterator._workers:
        worker.kill()


def hide_worker_info() -> None:
    """Makes `get_worker_info()` give None in this loader worker."""
    torch.utils.data._utils.worker._worker_info = None
