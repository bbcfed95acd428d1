"""Forward passes that change parameters or extra state, as a teacher's update in `loss` does.

That is right while each rank makes one pass a step. Otherwise the result would follow the number
of passes, and so the number of ranks.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from muster import dist
from muster.engine.batches import Batch
from muster.engine.parallel import Strategy
from muster.engine.parts.module_state import (
    Attributes,
    Changes,
    extra_states,
    set_attributes,
    set_extra_states,
)
from muster.engine.parts.nested import leaves
from muster.engine.parts.observer import Observer
from muster.engine.parts.step import Step
from muster.errors import InputError

from .fingerprints import digests

log = logging.getLogger(__name__)


class PassGuard(Observer):
    def __init__(self, strategy: Strategy, repeats_passes: bool, sizes_vary: bool) -> None:
        """`repeats_passes` says that the loss runs some forward passes twice."""
        self.sizes_vary = sizes_vary
        self.strategy = strategy
        self.model = strategy.model
        self.repeats_passes = repeats_passes
        self.warned = False

    @contextmanager
    def around_passes(self, batch: Batch, step: Step) -> Iterator[None]:
        strategy = self.strategy
        is_short = self.sizes_vary or batch.size < strategy.cfg.batch_size
        leaves_idle = is_short and not strategy.by_rank(batch.size, batch.lengths)[-1]
        with ExitStack() as contexts:
            if leaves_idle:
                contexts.enter_context(self.catching_up(idle=not batch.micro_batches))
            if step.audited and self.passes_matter(batch):
                contexts.enter_context(self.refusing_changes())
            yield

    def passes_matter(self, batch: Batch) -> bool:
        several = len(batch.micro_batches) > 1
        if self.repeats_passes:
            return several or not self.strategy.keeps_graphs
        return several and (self.strategy.cfg.exact or self.strategy.world_size > 1)

    def state(self) -> dict[str, Any]:
        """A digest of each parameter, and of each module's extra state."""
        found = digests(self.strategy.parameters.named)
        for name, state in extra_states(self.model).items():
            found[f"the extra state of {name or 'the model'}"] = digests(dict(leaves(state)))
        return found

    @contextmanager
    def refusing_changes(self) -> Iterator[None]:
        """The first pass may change anything. So a clamp, which acts only once, is fine."""
        calls = 0
        state = {}
        attributes = None

        def before_call() -> None:
            nonlocal calls, state, attributes
            calls += 1
            if calls == 2:
                state = self.state()
                attributes = Attributes(self.model, {})

        self.strategy.before_call = before_call
        yield
        self.strategy.before_call = None
        if not attributes:
            return
        self.warn_of_attributes(attributes.changes())
        if changed := [name for name, now in self.state().items() if now != state[name]]:
            raise InputError(
                f"Each forward pass changes {changed[0]}, so the result would depend on how the "
                "batch is split into micro-batches and ranks. Change it once a step, in the task's "
                "before_step() or after_step()."
            )

    def warn_of_attributes(self, changes: Changes) -> None:
        """Only a warning, since a module may count its calls or keep its last output harmlessly."""
        if self.strategy.cfg.exact:  # Each lane starts from the same attributes.
            return
        names = [
            f"{module}.{key}".removeprefix(".")
            for module, values in changes.items()
            for key, value in values.items()
            if isinstance(value, int | float)
        ]
        if names and not self.warned and dist.is_main_process():
            log.warning(
                f"Each forward pass changes the model's {names[0]}. If the loss uses it, the "
                "result depends on the number of ranks: set it from step.number in before_step()."
            )
        self.warned |= bool(names)

    @contextmanager
    def catching_up(self, idle: bool) -> Iterator[None]:
        """A short batch leaves some ranks `idle`. They take over what rank 0's pass changes."""
        main = dist.is_main_process()
        before = self.state() if main or idle else {}
        attributes = Attributes(self.model, {}) if main else None
        yield
        news = None
        if attributes:
            changed = {
                name: before[name] for name, now in self.state().items() if now != before[name]
            }
            named = self.strategy.parameters.named
            values = {name: named[name].detach() for name in changed.keys() & named.keys()}
            extra = extra_states(self.model) if changed.keys() - named.keys() else {}
            flags = {name: parameter.requires_grad for name, parameter in named.items()}
            news = changed, values, extra, attributes.changes(), flags
        changed, values, extra, new_attributes, flags = dist.broadcast_object(news)
        # A rank that had drifted away already is left for the guard on weights to find.
        if not idle or any(before[name] != old for name, old in changed.items()):
            return
        for name, parameter in self.strategy.parameters.named.items():
            parameter.requires_grad_(flags[name])
            if name in values:
                parameter.detach().copy_(values[name])
        set_extra_states(self.model, extra)
        set_attributes(self.model, new_attributes, self.strategy.device)
