"""Mixed precision: autocast, and the loss scaling that fp16 needs."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from muster.engine.config import TrainConfig

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """The context in which a forward pass runs."""
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, DTYPES[precision])


def widened(tensor: Tensor) -> Tensor:
    """The tensor in fp32 at least, and cut from its graph."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


class LossScaler(torch.amp.GradScaler):
    """torch's scaler, for a summed loss and for optimizers that may get no gradient in a step.

    Outside fp16 it does nothing but step the optimizers.
    """

    def __init__(self, cfg: TrainConfig, device: torch.device) -> None:
        # The loss is a sum, so the scale starts as far below the usual as the sum is larger.
        init_scale = 2.0**16 / cfg.batch_size
        super().__init__(device.type, init_scale, enabled=cfg.precision == "fp16")
        self.one = torch.ones((), device=device)
        self.scale(self.one)  # A rank may go without a first batch, which would set the scale up.
        self.stepped = False

    def current(self) -> Tensor:
        """The scale, read without a wait for the device."""
        return self.scale(self.one)

    def unscale(self, optimizers: Iterable[Optimizer]) -> None:
        """Takes the scale out of the optimizers' gradients."""
        for optimizer in optimizers:
            self.unscale_(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """Steps the optimizer, unless its gradient has overflowed."""
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if self.is_enabled() and all(parameter.grad is None for parameter in parameters):
            return
        super().step(optimizer, *args, **kwargs)
        self.stepped = True

    def update(self, new_scale: Any = None) -> None:
        """Lowers the scale after an overflow, and raises it after many steps without one."""
        if self.stepped:
            super().update(new_scale)
        self.stepped = False

    def skip(self) -> None:
        """Ends a step that no optimizer takes. The scale stays as it is."""
        super().update(self.current())  # It forgets which gradients were unscaled.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A fork may turn fp16 on, and then there is no scale to take over."""
        if state_dict:
            super().load_state_dict(state_dict)
