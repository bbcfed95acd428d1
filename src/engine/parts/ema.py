"""An exponential moving average of the trained parameters, and of buffers such as BatchNorm's."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from muster.engine.config import TrainConfig
from muster.engine.guards.finite import is_finite

from . import private
from .buffers import Buffers
from .model import Parameters, preserved
from .module_state import is_writable
from .precision import widened

log = logging.getLogger(__name__)

WARMUP_POWER = 2 / 3  # as in timm


class Average:
    """With no decay it holds nothing, and does nothing."""

    def __init__(self, parameters: Parameters, buffers: Buffers, cfg: TrainConfig) -> None:
        self.parameters = parameters
        self.buffers = buffers
        self.decay = cfg.ema
        self.warms_up = cfg.ema_warmup
        self.values: dict[str, Tensor] = {}
        self.infinite: set[str] = set()  # buffers that are so in part, as masks are
        self.sources()

    def sources(self) -> dict[str, Tensor]:
        """The tensors that are averaged. One that is new or has grown starts at its value."""
        if self.decay is None:
            return {}
        found: dict[str, Tensor] = dict(self.parameters.trained)
        for name, buffer in self.buffers.named().items():
            if buffer.is_floating_point() and buffer.itemsize > 1 and is_writable(buffer):
                found[name] = buffer
        for name in self.values.keys() - found.keys():
            del self.values[name]
        for name, tensor in found.items():
            if name not in self.values or self.values[name].shape != tensor.shape:
                # In bf16 the small steps of an average would round to nothing.
                self.values[name] = widened(tensor).clone()
                self.note_if_infinite(name)
        return found

    def warn_if_slow(self, max_steps: int) -> None:
        initial = 0 if self.warms_up else (self.decay or 0) ** max_steps
        if initial > 0.1:
            log.warning(
                f"With train.ema={self.decay}, the initial weights will make up {initial:.0%} of "
                "the final average. Lower it, or set train.ema_warmup=true."
            )

    def note_if_infinite(self, name: str) -> None:
        if name not in self.parameters.named and not is_finite(self.values[name]):
            self.infinite.add(name)

    def update(self, number: int) -> None:
        """Takes in the weights after that step."""
        if self.decay is None:
            return
        decay = min(self.decay, 1 - number**-WARMUP_POWER) if self.warms_up else self.decay
        present = {name: widened(tensor) for name, tensor in self.sources().items()}
        # Under FSDP the parameters are shards and the buffers are not. One call cannot take both.
        trained = self.parameters.trained.keys()
        for names in filter(None, (present.keys() & trained, present.keys() - trained)):
            averages = [self.values[name] for name in names]
            private.lerp_each_(averages, [present[name] for name in names], 1 - decay)
        for name in self.infinite & present.keys():
            value = self.values[name]
            value.copy_(torch.where(value.isfinite(), value, present[name]))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights."""
        sources = self.sources()
        with preserved(sources.values()):
            for name, tensor in sources.items():
                tensor.detach().copy_(self.values[name])
            yield

    def state_dict(self) -> dict[str, Tensor]:
        return self.values

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """What `state` lacks starts at its present value. A fork may turn the average off."""
        for name in self.sources().keys() & state.keys():
            self.values[name].copy_(state[name])
            self.note_if_infinite(name)
