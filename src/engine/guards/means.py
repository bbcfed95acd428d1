"""Tells from a loss's graph that it is a mean, where the engine needs a sum.

It looks only at the last few operations, and at none of the loss's values. What it cannot be sure
of passes, such as a mean times its count, or a sum of each sample's own mean.
"""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from muster.engine.parts import private
from muster.errors import InputError

# These keep a single number as it is, but for its sign.
TRANSPARENT = {"Neg", "ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze", "Sum", "Mean"}
SELECTIONS = {"Index", "MaskedSelect"}


def require_sum(total: Tensor, count: Any, samples: int, is_whole_batch: bool) -> None:
    """Raises if `total`, the loss of so many `samples`, is a mean that comes with a count."""
    if count is None and is_whole_batch:
        return
    addends = list(_addends(total.grad_fn))
    if not any(_name(node) in ("Mean", "Div") or _reduces_by_mean(node) for node, _ in addends):
        return  # so that a sound loss never waits for the device
    things = samples if count is None else float(count.sum() if hasattr(count, "sum") else count)
    # A mean of one thing is its sum. With an addend for each thing, each may be its own mean.
    if things <= 1 or len(addends) >= things or len(addends) >= samples > 2:
        return
    if count is None:  # Then a division is likely by the global batch's count, as it should be.
        addends = [(node, 0.0 if _name(node) == "Div" else factor) for node, factor in addends]
    factors = [factor for node, factor in addends if _is_mean(node, samples, things)]
    is_blend = len(factors) == len(addends) and math.isclose(sum(factors), 1, rel_tol=1e-6)
    if 1.0 not in factors and not is_blend:
        return
    if count is None:
        raise InputError(
            "The task's loss() returns a mean with None for its count, so the means of all ranks "
            "and micro-batches would be added. Write: return loss * count, count"
        )
    raise InputError(
        f"The task's loss() returns a mean, with a count of {things:g}. Muster divides by the "
        "count, so the gradient would be too small, and would depend on the number of ranks. "
        "Return the sum:\n"
        '    return F.cross_entropy(logits, y, reduction="sum"), len(y)\n'
        "or multiply each mean, such as the .loss of a transformers model, by its count:\n"
        "    return loss * count, count"
    )


def _addends(root: Any) -> Iterator[tuple[Any, float]]:
    """The terms that are added up in a number, each with its constant factor."""
    waiting = [(root, 1.0)] if root else []
    while waiting:
        node, factor = waiting.pop()
        name = _name(node)
        inputs = _inputs(node)
        if name in ("Add", "Sub") or (name in TRANSPARENT and math.prod(_shape(node)) == 1):
            waiting += [(one, factor) for one in inputs]
        elif name == "Mul" and (constant := _constant(node)) is not None:
            waiting += [(one, factor * abs(constant)) for one in inputs]
        else:
            yield node, factor


def _is_mean(node: Any, samples: int, things: float) -> bool:
    """Whether the node averages over the samples, or over the things that are counted."""
    if _reduces_by_mean(node):
        return True
    inputs = _inputs(node)
    if _name(node) == "Mean":
        shape = _shape(node)
        source = _name(inputs[0])
        if source in SELECTIONS or math.prod(shape) == things > 2:
            return True
        # x.sum(0).mean() has summed over the samples, and so may a stack of two views' losses.
        is_summed = source == "Sum" and 0 in private.saved(inputs[0], "dim", ())
        is_pair = source == "Stack" and samples <= 2
        return shape[0] % samples == 0 and not is_summed and not is_pair
    if _name(node) == "Div" and len(inputs) == 1 and things > 2:
        divisor = private.saved(node, "other")
        is_count = divisor is not None and float(divisor) == things
        # A sequence may be as long as the batch is large, and its length a fair divisor.
        shape = _shape(inputs[0])
        return is_count and things not in shape[1:]
    return False


def _name(node: Any) -> str:
    return node.name().partition("Backward")[0]


def _inputs(node: Any) -> list[Any]:
    return [one for one, _ in node.next_functions if one is not None]


def _shape(node: Any) -> tuple[int, ...]:
    """That of the node's first input."""
    inputs = [pair for pair in node.next_functions if pair[0] is not None]
    return private.shape_of_output(*inputs[0]) if inputs else ()


def _reduces_by_mean(node: Any) -> bool:
    """Whether it is one of torch's losses, with reduction="mean"."""
    return private.saved(node, "reduction") == 1


def _constant(product: Any) -> float | None:
    """The Python number by which a product multiplies."""
    other = private.saved(product, "other") if len(_inputs(product)) == 1 else None
    if isinstance(other, Tensor):
        return float(other) if other.is_cpu and not other.ndim else None
    return other
