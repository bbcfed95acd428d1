"""Runs a causal language model on rows of tokens, with no padding and without the full logits.

Rows are laid end to end, and attention is computed for each alone. That suits only a model that
mixes tokens nowhere else, so `Runner.fit` tries it, and pads if the model fails.
"""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from muster.data.dialogues import Row
from muster.engine.reading.transfer import to_device

from .attention import logits_by_row, uses_sdpa

log = logging.getLogger(__name__)

CHUNK = 256  # tokens whose logits exist at one time


@dataclass
class Packed:
    """Rows, end to end."""

    tokens: Tensor
    positions: Tensor
    lengths: list[int]
    places: Tensor  # of the tokens that a learnt one follows
    targets: Tensor  # those learnt ones

    @classmethod
    def of(cls, rows: list[Row]) -> "Packed":
        lengths = [len(row.tokens) - 1 for row in rows]
        tokens = np.concatenate([row.tokens[:-1] for row in rows])
        positions = np.concatenate(list(map(np.arange, lengths)))
        places = np.flatnonzero(np.concatenate([row.learnt[1:] for row in rows]))
        targets = np.concatenate([row.tokens[1:] for row in rows])[places]
        tensors = [torch.from_numpy(one) for one in (tokens, positions, places, targets)]
        return cls(tensors[0], tensors[1], lengths, tensors[2], tensors[3])


class Runner:
    """Computes the losses of the learnt tokens. Call `fit` first."""

    packs = False
    chunks = False  # whether `logits_of` gives the model's logits

    def losses(self, model: Any, batch: Packed, reduction: str = "none") -> Tensor:
        """The cross-entropy of each target."""
        if not self.chunks:
            logits = self.run(model, batch)[batch.places].float()
            return F.cross_entropy(logits, batch.targets, reduction=reduction)
        hidden = self.hidden_states(model, batch)[0][batch.places]
        head = model.get_output_embeddings()
        is_plain = type(head) is nn.Linear and _scale_and_cap(model) == (1, None)
        # In 16 bits, torch's fused loss would round the loss itself.
        in_fp32 = hidden.dtype == torch.float32 and not torch.is_autocast_enabled(
            hidden.device.type
        )
        if is_plain and in_fp32:
            return _linear_cross_entropy(hidden, head, batch.targets, reduction)
        chunks = zip(hidden.split(CHUNK), batch.targets.split(CHUNK), strict=True)
        losses = [checkpoint(_losses_of, model, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.cat(losses).sum() if reduction == "sum" else torch.cat(losses)

    def hidden_states(self, model: Any, batch: Packed) -> tuple[Tensor, Tensor]:
        """What the model's head would get. It gets only the first, whose logits come second."""
        taken = []

        def divert(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:, :1].detach()

        with model.get_output_embeddings().register_forward_pre_hook(divert):
            logits = self.call(model, batch)
        return self.unpadded(taken[0], batch), logits[0, 0]

    def run(self, model: Any, batch: Packed) -> Tensor:
        """The logits of every token."""
        return self.unpadded(self.call(model, batch), batch)

    def call(self, model: Any, batch: Packed) -> Tensor:
        rows = batch.tokens.split(batch.lengths)
        if not self.packs:
            mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True)
            tokens = pad_sequence(list(rows), batch_first=True)
            return model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
        tokens = batch.tokens[None]
        return logits_by_row(model, tokens, batch.lengths, position_ids=batch.positions[None])

    def unpadded(self, values: Tensor, batch: Packed) -> Tensor:
        if self.packs:
            return values[0]
        return torch.cat([row[:size] for row, size in zip(values, batch.lengths, strict=True)])

    def fit(self, model: Any, row: Row) -> None:
        """Finds out by trial, on a row of the data, what the model allows."""
        device = model.get_input_embeddings().weight.device
        short = Row(row.tokens[-9:], row.learnt[-9:], 0)
        alone, twice = (to_device(Packed.of([short] * count), device) for count in (1, 2))
        self.packs = False
        expected = self.run(model, alone)
        self.chunks = self.finds_logits(model, alone)
        if not self.chunks:
            log.info("This model makes its logits in a way of its own, so they are held whole.")
        self.packs = uses_sdpa(model)
        self.packs = self.packs and self.keeps_rows_apart(model, twice, expected)
        if not self.packs:
            log.info("This model does not keep packed rows apart, so its batches are padded.")

    def finds_logits(self, model: Any, batch: Packed) -> bool:
        try:
            hidden, logits = self.hidden_states(model, batch)
            return _are_close(logits_of(model, hidden[:1])[0], logits)
        except (AttributeError, IndexError, RuntimeError):  # It has no such head.
            return False

    def keeps_rows_apart(self, model: Any, twice: Packed, expected: Tensor) -> bool:
        """The first row is made NaN, which spoils whatever it reaches, however faintly."""
        length = twice.lengths[0]

        def spoil(module: nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
            return torch.cat([embedded[:, :length] * torch.nan, embedded[:, length:]], 1)

        try:
            with model.get_input_embeddings().register_forward_hook(spoil):
                return _are_close(self.run(model, twice)[length:], expected)
        except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):
            return False  # It does more with its masks than hand them to attention.


def logits_of(model: Any, hidden: Tensor) -> Tensor:
    scale, cap = _scale_and_cap(model)
    logits = model.get_output_embeddings()(hidden).float() * scale
    return cap * torch.tanh(logits / cap) if cap else logits


def _scale_and_cap(model: Any) -> tuple[float, float | None]:
    """What Cohere's, Granite's and Gemma's models do after their head."""
    config = vars(model.config.get_text_config())
    scale = (config.get("logit_scale") or 1) / (config.get("logits_scaling") or 1)
    return scale, config.get("final_logit_softcapping")


def _losses_of(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits_of(model, hidden), targets, reduction="none")


@torch.compiler.disable
def _linear_cross_entropy(hidden: Tensor, head: Any, targets: Tensor, reduction: str) -> Tensor:
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=CHUNK)
    return F.linear_cross_entropy(
        hidden, head.weight, targets, linear_bias=head.bias, reduction=reduction, options=options
    )


def _are_close(found: Tensor, expected: Tensor) -> bool:
    """Within rounding, which TF32 makes coarse."""
    tolerance = 3e-3 if expected.dtype == torch.float32 else 3e-2
    error = (found.float() - expected.float()).norm()
    return found.shape == expected.shape and bool(error <= tolerance * expected.float().norm())
