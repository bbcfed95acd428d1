"""Under FSDP, ranks in different blocks of one size would mix their weights. This stops that.

A rank that goes where the ranks went last time sends nothing. One that goes elsewhere first waits
for the others to do the same. If they do not, the roll call sees ranks in different collectives.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from muster import dist
from muster.dist import DistError
from muster.dist.monitor import marks
from muster.dist.torch_private import before_collectives
from muster.errors import InputError

ADVICE = (
    "Under FSDP all ranks must call the same blocks in the same order. Leave a block that samples "
    "may skip out of the task's `blocks`. Call `generate` once for a whole micro-batch, with "
    "synced_gpus=True. Or use train.strategy=ddp"
)


class BlockOrder:
    def __init__(self) -> None:
        self.agreed: dict[tuple[str, int], str] = {}  # by the task's function, and a count in it
        self.function: str | None = None  # that is running
        self.count = 0

    @contextmanager
    def forward_pass(self, function: str) -> Iterator[None]:
        """Inside, the task's function of that name runs. Every rank must enter it."""
        self.function = function
        self.count = 0
        try:
            with before_collectives(lambda: self.arrive("a collective")):
                yield
            self.arrive("the end of a forward pass")
        finally:
            self.function = None

    @torch.compiler.disable
    def arrive(self, place: str) -> None:
        """Call it before anything that needs the other ranks."""
        if self.function is None:
            return
        key = self.function, self.count
        self.count += 1
        if self.agreed.get(key) != place:
            try:
                dist.all_reduce_numbers(f"FSDP at {place} [{ADVICE}]")
            except DistError as error:
                cause = str(error).replace(f" [{ADVICE}]", "")
                raise InputError(f"{cause}. {ADVICE}.") from None
            self.agreed[key] = place
        marks.wait_from_now(f"FSDP at {place}")
