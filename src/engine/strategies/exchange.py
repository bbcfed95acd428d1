"""Lets ranks gather weights from shards, although they make different forward passes.

FSDP needs all ranks to call the same blocks in the same order, which uneven batches and `generate`
do not. Here a rank asks for the block that it needs, and all ranks send their rows of it, also
those that need another or have finished. So no sample is repeated or made up to keep them in step.
"""

from collections.abc import Callable
from itertools import count
from weakref import WeakValueDictionary

from torch import Tensor

from muster import dist

NOTHING = -1
# The error shows this name if other ranks make another call, as when score() runs the model.
CALL = "running a model in shards (outside predict and after_evaluation, set eval.strategy=ddp)"

# One table serves all models, since one rank may need a teacher while another needs its student.
_requests: WeakValueDictionary[int, "Request"] = WeakValueDictionary()
_numbers = count()
_served = NOTHING


class Request:
    """What a rank may ask for. All ranks must make the same ones, in the same order."""

    def __init__(self, all_gather: Callable[[], list[Tensor]]) -> None:
        self.all_gather = all_gather
        self.number = next(_numbers)
        _requests[self.number] = self

    def fetch(self) -> list[Tensor]:
        """Serves the other ranks until this rank's turn comes. Returns the whole tensors."""
        return _serve_until(self.number)


def finish() -> None:
    """Serves the other ranks until none needs more.

    Every rank must call it between unequal forward passes and any other collective.
    """
    _serve_until(NOTHING)


def _serve_until(request: int) -> list[Tensor]:
    while (due := _agree(request)) != NOTHING:
        with dist.waiting("the all-gather of a block"):
            if due == request:
                return _requests[due].all_gather()
            _requests[due].all_gather()
    return []


def _agree(request: int) -> int:
    """The request to serve next. They are taken in a circle, so that ranks fall into step."""
    global _served
    rank, world_size = dist.get_dist_info()
    own = [request if other == rank else 0 for other in range(world_size)]
    wanted = {int(number) for number in dist.all_reduce_numbers(CALL, numbers=own)} - {NOTHING}
    ahead = [number for number in wanted if number > _served]
    _served = min(ahead or wanted, default=NOTHING)
    return _served
