"""The optimizers: their parameter groups, their gradients and their state."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from muster.engine.checkpoint.optimizer_state import (
    load_optimizer_state,
    numbers_of,
    optimizer_state,
)
from muster.engine.config import TrainConfig
from muster.engine.task import Phase, Task
from muster.errors import InputError

from . import private
from .model import Parameters, matching, preserved

log = logging.getLogger(__name__)

Group = dict[str, Any]


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def clip_gradients(
    parameters: list[nn.Parameter], max_norm: float | None, count: Tensor | None = None
) -> Tensor:
    """Returns the gradient's norm, and then limits it to `max_norm` if there is one.

    With a `count`, the gradient is a sum, which is divided in the same pass.
    """
    parameters = [p for p in parameters if p.numel()]  # FSDP does not shard an empty one.
    if max_norm and count is None:
        return nn.utils.clip_grad_norm_(parameters, max_norm)
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = nn.utils.get_total_norm(gradients)
    if max_norm and count is not None and gradients:
        norm = norm / count
        private.multiply_each_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1) / count)
    return norm


class Optimizers:
    """The task's phases, and all of their optimizers."""

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        parameters: Parameters,
        make_optimizer: Callable[..., Optimizer],
        cfg: TrainConfig,
        frozen_last: bool = False,
    ) -> None:
        """`frozen_last` is for a checkpoint whose groups with nothing to train come last."""
        self.parameters = parameters
        self.frozen_last = frozen_last
        self.make_optimizer = make_optimizer
        self.rules = [Rule(model, rule) for rule in cfg.groups]
        self.made: list[Optimizer] = []
        self.waiting: list[tuple[nn.Parameter, Optimizer, int]] = []  # frozen; its future group

        self.phases = [_checked(phase) for phase in task.build_phases(model, self.make)]
        names = [phase.name for phase in self.phases]
        if not names or len(set(names)) < len(names):
            raise InputError(f"build_phases() gave the phases {names}. Give each its own name.")
        used = [optimizer for phase in self.phases for optimizer in phase.optimizers]
        self.all = list(dict.fromkeys(used))
        if cfg.precision == "fp16" and len(self.all) < len(used):
            raise InputError(
                "train.precision=fp16 cannot step one optimizer in two phases. Use bf16, or give "
                "each phase its own optimizer."
            )
        for optimizer in self.all:
            _check_optimizer(optimizer)
            if self.rules and optimizer not in self.made:
                optimizer.param_groups[:] = self.apply_rules(optimizer.param_groups)
                if any("lr_scale" in rule.options for rule in self.rules):
                    raise InputError(
                        "train.groups sets lr_scale, which multiplies optim.lr, but the task has "
                        "built an optimizer with a rate of its own. Set lr instead."
                    )
        self.check_rules()
        groups = enumerate(self.all[0].param_groups)
        self.logged_group = next((number for number, group in groups if group["params"]), 0)
        self.built_numbers = [numbers_of(optimizer) for optimizer in self.all]
        self.members: dict[str, list[nn.Parameter]] = {}  # of each phase
        self.sizes: list[int] = []
        self.admit_thawed()

    def make(self, parameters: Iterable[Any], **options: Any) -> Optimizer:
        """Builds the config's `optim` on parameters, or on groups of them."""
        _require_whole_state(getattr(inspect.unwrap(self.make_optimizer), "func", None))
        groups = self.apply_rules(_as_groups(parameters))
        if self.frozen_last:
            groups.sort(key=lambda group: not any(p.requires_grad for p in group["params"]))
        active = [g | {"params": [p for p in g["params"] if p.requires_grad]} for g in groups]
        if _can_fuse(partial(self.make_optimizer, **options), self.parameters.trained.values()):
            options["fused"] = True
        optimizer = self.make_optimizer(active, **options)
        for group, given in zip(optimizer.param_groups, groups, strict=False):
            if "lr_scale" in given and "lr" not in given:
                group["lr"] = group["lr"] * given["lr_scale"]
        self.made.append(optimizer)
        for number, group in enumerate(groups):
            self.waiting += [(p, optimizer, number) for p in group["params"] if not p.requires_grad]
        return optimizer

    def apply_rules(self, groups: list[Group]) -> list[Group]:
        """Divides each group by `train.groups`, of which the first match wins."""
        divided = []
        for group in groups:
            by_rule: dict[Rule | None, list[nn.Parameter]] = {None: []}
            by_rule |= {rule: [] for rule in self.rules}
            for parameter in group["params"]:
                rule = next((rule for rule in self.rules if parameter in rule.parameters), None)
                by_rule[rule].append(parameter)
            for rule, members in by_rule.items():
                if members or not (group["params"] or rule or self.frozen_last):
                    options = rule.options if rule else {}
                    divided.append(group | options | {"params": members})
        return divided

    def check_rules(self) -> None:
        """Refuses an option of `train.groups` that no optimizer has."""
        defaults = (getattr(optimizer, "defaults", {}) for optimizer in self.all)
        known = {"match", "lr_scale"}.union(*defaults)
        if unknown := [key for rule in self.rules for key in rule.options if key not in known]:
            raise InputError(f"train.groups sets {unknown[0]}. Use one of {sorted(known)}.")

    def admit_thawed(self) -> bool:
        """Starts to train what a hook has thawed or added. Returns whether there was any."""
        thawed = self.parameters.thawed()
        if not thawed and self.sizes == self._sizes():
            return False
        self.parameters.mark_trained(thawed)
        optimized = {p for optimizer in self.all for p in parameters_of(optimizer)}
        for parameter, optimizer, number in self.waiting:
            if parameter.requires_grad and parameter not in optimized:
                optimizer.param_groups[number]["params"].append(parameter)
        self._sort_into_phases()
        optimized = {p for optimizer in self.all for p in parameters_of(optimizer)}
        if left_out := [name for name in thawed if self.parameters.named[name] not in optimized]:
            log.warning(
                f"{left_out[0]} was thawed, but no optimizer has it. Leave frozen parameters in "
                "the task's parameter groups: they cost nothing until they are thawed."
            )
        return True

    def _sizes(self) -> list[int]:
        return [len(group["params"]) for one in self.all for group in one.param_groups]

    def _sort_into_phases(self) -> None:
        known = set(self.parameters.named.values())
        self.sizes = self._sizes()
        for phase in self.phases:
            own = {p for optimizer in phase.optimizers for p in parameters_of(optimizer)}
            if strangers := own - known:
                raise InputError(
                    f"An optimizer has a parameter of shape {tuple(strangers.pop().shape)} that "
                    "was not in the model when it was built, so it cannot be saved or shared "
                    "between ranks. Make it an attribute of the model in build_model()."
                )
            trained = self.parameters.trained.values()
            self.members[phase.name] = [p for p in trained if p in own or len(self.phases) == 1]

    def learning_rate(self) -> Any:
        """That of the first optimizer's first group that trains from the start."""
        return self.all[0].param_groups[self.logged_group].get("lr")

    @property
    def with_modes(self) -> list[Any]:
        """Those with `train()` and `eval()`: schedule-free ones keep other weights to evaluate."""
        return [one for one in self.all if hasattr(one, "train") and hasattr(one, "eval")]

    def train(self) -> None:
        for optimizer in self.with_modes:
            optimizer.train()

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Inside, the model has the weights that the optimizers mean to be evaluated."""
        # Switching there and back rounds, and a run must not depend on when it was saved.
        with preserved(self.parameters.trained.values() if self.with_modes else []):
            for optimizer in self.with_modes:
                optimizer.eval()
            try:
                yield
            finally:
                self.train()

    def averaged_weights(self) -> dict[str, Tensor]:
        """A copy of the weights of `eval_mode`, if those are other ones."""
        trained = self.parameters.trained if self.with_modes else {}
        with self.eval_mode():
            return {name: parameter.detach().clone() for name, parameter in trained.items()}

    def state_dict(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self.parameters.named.items()}
        first, *others = map(optimizer_state, self.all, repeat(names), self.built_numbers)
        return {"optimizer": first, "more_optimizers": others, "averaged": self.averaged_weights()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with preserved(self.parameters.trained.values() if self.with_modes else []):
            self.train()  # The weights were saved in training mode.
        saved = [state["optimizer"], *state["more_optimizers"]]
        if len(saved) != len(self.all):
            raise InputError(
                f"The checkpoint has {len(saved)} optimizer(s), and the task {len(self.all)}. "
                "Restore the task, or start a new run with train.init_from=RUN."
            )
        for optimizer, own_state in zip(self.all, saved, strict=True):
            load_optimizer_state(optimizer, own_state, self.parameters.named)
        self._sort_into_phases()


class Rule:
    """One entry of `train.groups`."""

    def __init__(self, model: nn.Module, entry: dict[str, Any]) -> None:
        self.parameters = set(matching(model, entry["match"], "train.groups"))
        self.options = {key: value for key, value in entry.items() if key != "match"}


def _as_groups(parameters: Iterable[Any]) -> list[Group]:
    """Any of the forms that torch's optimizers take, as groups with lists of parameters."""
    entries = list(parameters)
    if not entries:
        raise InputError("The task gave an optimizer no parameters. Check its parameter groups.")
    groups = []
    for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        unnamed = [entry[1] if isinstance(entry, tuple) else entry for entry in given]
        groups.append(group | {"params": unnamed})
    return groups


def _can_fuse(make_optimizer: Callable[..., Optimizer], parameters: Iterable[Tensor]) -> bool:
    """Whether to ask for the fused kernel, which the user has neither chosen nor ruled out."""
    options = inspect.signature(make_optimizer).parameters
    # Only Adam: fused SGD fails on a parameter whose first gradient comes late.
    if not {"amsgrad", "fused", "foreach"} <= options.keys():
        return False
    if options["fused"].default is not None or options["foreach"].default is not None:
        return False
    return all(parameter.is_floating_point() for parameter in parameters)


def _checked(phase: Any) -> Phase:
    if not isinstance(phase, Phase):
        raise InputError("build_phases() must return a list of muster.engine.Phase.")
    if hasattr(phase.optimizers, "param_groups"):  # one, without its list
        phase = replace(phase, optimizers=[phase.optimizers])  # type: ignore[list-item]
    if not phase.optimizers or phase.every < 1:
        raise InputError(f"The phase {phase.name} needs an optimizer, and every=1 or more.")
    return phase


def _require_whole_state(kind: Any) -> None:
    # By its name, since it is slow to import.
    if any(base.__name__ == "ZeroRedundancyOptimizer" for base in getattr(kind, "__mro__", ())):
        raise InputError(
            "ZeroRedundancyOptimizer keeps part of its state on each rank, where no checkpoint "
            "reaches it. Use the optimizer inside it, with train.strategy=fsdp to shard its state."
        )


def _check_optimizer(optimizer: Optimizer) -> None:
    _require_whole_state(type(optimizer))
    name = type(optimizer).__name__
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is inspect.Parameter.empty:
        raise InputError(
            f"{name} needs a closure, to compute the loss several times in a step, and Muster "
            "computes it once. Use another optimizer, such as optim=adamw."
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise InputError(
            f"{name} needs sparse gradients, and Muster sums dense ones. Use another optimizer, "
            "such as optim=adamw."
        )
