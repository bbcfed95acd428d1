"""Losses, weights and buffers that are not finite, and an fp16 run that never takes a step."""

import torch
from torch import Tensor

from muster.engine.parts.layout import local_part
from muster.runs.files import RunError
from muster.runs.folder import RunFolder

WEIGHT_ADVICE = (
    "If the gradient was not finite, resume the run with train.max_bad_steps=10 to skip such "
    "steps, or with debug=anomaly to find the operation at fault."
)
BUFFER_ADVICE = (
    "Look for a sample with huge values, which a running statistic never forgets. If the buffer "
    "is meant to be infinite, as a mask is, build it so in the module's constructor."
)
# Each skipped step halves the scale, so after this many the gradient itself is at fault.
MOST_OVERFLOWS = 30


class BadStep(Exception):
    """Raised on every rank. blame.py makes a `NotFinite` of it, which names the samples."""

    def __init__(self, fault: str, step: int, in_a_row: int = 0, is_spike: bool = False) -> None:
        """`in_a_row` counts the bad steps up to this one, if they have all been taken back."""
        super().__init__(f"{fault} at step {step}")
        self.fault = fault
        self.step = step
        self.in_a_row = in_a_row
        self.is_spike = is_spike


class NotFinite(RunError):
    """Ends a run, and says what is left of it and how to go on."""

    def __init__(self, what: str, step: int, run: RunFolder, advice: str = WEIGHT_ADVICE) -> None:
        earlier = [
            path for path in run.checkpoints.glob("step_*") if path.name < f"step_{step:08d}"
        ]
        way_back = "For a lower optim.lr or a train.clip_grad, start a new run."
        if earlier:
            advice = f"The last checkpoint stands. {advice}"
            way_back = f"For a lower optim.lr or a train.clip_grad, use fork={max(earlier)}"
        super().__init__(f"{what}. {advice} {way_back}")
        self.step = step


def is_finite(tensor: Tensor) -> bool:
    """Of this rank's part. The extremes tell, and need no temporary as large as the tensor."""
    tensor = local_part(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if not tensor.numel() or not tensor.is_floating_point() or tensor.layout != torch.strided:
        return True
    if tensor.itemsize == 1:  # fp8 has no aminmax.
        tensor = tensor.float()
    return all(extreme.isfinite() for extreme in tensor.detach().aminmax())
