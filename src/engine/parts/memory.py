"""What an error says when a pass has run out of memory."""

from collections.abc import Collection, Mapping

import torch

from muster.runs.limits import SMALLER

TOO_LARGE = (
    "One sample does not fit. Try train.activation_checkpointing=true, bf16 in train.precision "
    "and eval.precision, or FSDP on more ranks with train.strategy=fsdp."
)
NOT_IN_EXACT_MODE = "In exact mode that size is part of the result, so start a new run with it."


def is_out_of_memory(error: BaseException) -> bool:
    """A CPU and a Mac's GPU raise a plain RuntimeError for that."""
    words = "can't allocate memory", "MPS backend out of memory", "CUDA error: out of memory"
    is_worded = isinstance(error, RuntimeError) and any(map(str(error).__contains__, words))
    return isinstance(error, torch.OutOfMemoryError) or is_worded


def advice(sizes: Mapping[str, int], samples: int, automatic: Collection[str], exact: bool) -> str:
    """`sizes` has the size of the pass by each key that can limit it."""
    if samples < 2:
        return TOO_LARGE
    key = next((key for key in sizes if key in automatic), next(iter(sizes)))
    half = max((sizes[key] + 1) // 2, 1)
    if key in automatic and half < sizes[key]:
        return SMALLER.format(key=key, size=half)
    if exact:
        return f"Try {key}={half}. {NOT_IN_EXACT_MODE}"
    return f"With {key}=auto, Muster finds a size that fits, and the result stays the same."
