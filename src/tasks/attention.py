"""Tells transformers' attention where rows end, so that it needs no mask and no wait for a GPU.

Its own functions still do the work. Outside `logits_by_row` they are called as ever.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from muster.engine import require

_lengths: list[int] = []  # of the rows, while `logits_by_row` calls a model


class RowMasks(NamedTuple):
    lengths: list[int]
    masks: list[Tensor | None]  # None for a plain causal one


def uses_sdpa(model: Any) -> bool:
    return model.config._attn_implementation == "sdpa"


def logits_by_row(model: Any, tokens: Tensor, lengths: list[int], **inputs: Any) -> Tensor:
    """Each line of `tokens` holds rows of these lengths, end to end. Padding may only come last."""
    if uses_sdpa(model):
        # Given no mask, transformers would wait for the device, to look for the rows itself.
        inputs["attention_mask"] = torch.ones_like(tokens)
        _set_lengths(lengths)
    try:
        return model(input_ids=tokens, use_cache=False, **inputs).logits
    finally:
        _lengths.clear()


@torch.compiler.disable
def _set_lengths(lengths: list[int]) -> None:
    _register()
    _lengths[:] = lengths


@functools.cache
def _register() -> None:
    transformers = require("transformers", "hf")
    interfaces = transformers.AttentionMaskInterface, transformers.AttentionInterface
    for interface, wrapper in zip(interfaces, (_make_mask, _attend), strict=True):
        interface.register("sdpa", partial(wrapper, interface()["sdpa"]))


def _make_mask(make: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return _masks_of_rows(make, options) if _lengths else make(*args, **options)


@torch.compiler.disable
def _masks_of_rows(make: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Each row's own mask, such as a sliding window, as if it were alone."""
    options = options | {"attention_mask": None}
    if len(_lengths) == 1:
        return make(**options)
    masks = [make(**options | {"q_length": size, "kv_length": size}) for size in _lengths]
    return RowMasks(list(_lengths), masks)


def _attend(sdpa: Callable[..., Any], /, module: nn.Module, *args: Any, **options: Any) -> Any:
    if not isinstance(args[3] if args[3:] else options.get("attention_mask"), RowMasks):
        return sdpa(module, *args, **options)
    if not args[3:]:
        args += (options.pop("attention_mask"),)
    return _attend_by_row(partial(sdpa, module), args, options)


@torch.compiler.disable
def _attend_by_row(sdpa: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    query, key, value, mask, *rest = args
    parts = (tensor.split(mask.lengths, 2) for tensor in (query, key, value))
    outputs = [sdpa(*row, *rest, **options)[0] for row in zip(*parts, mask.masks, strict=True)]
    return torch.cat(outputs, 1), None
