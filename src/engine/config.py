"""The engine's settings. Their defaults are in conf/, and docs/config.md explains them."""

import math
from dataclasses import dataclass, field
from typing import Any

from muster.errors import InputError

PRECISIONS = ("fp32", "bf16", "fp16")
STRATEGIES = ("ddp", "fsdp")


def _at_least(least: float, section: str, settings: object, names: str) -> None:
    for name in names.split():
        if (value := getattr(settings, name)) is not None and not value >= least:
            raise InputError(f"{section}{name} is {value}. Set it to {least} or more.")


def _one_of(choices: tuple[str, ...], key: str, value: str) -> None:
    if value not in choices:
        raise InputError(f"{key} is {value!r}. Use one of: {', '.join(choices)}.")


def _interval(key: str, value: Any) -> int | str | None:
    if value in (None, "epoch"):
        return value
    if not str(value).isdecimal():
        raise InputError(f"{key} is {value!r}. Give a number of steps, `epoch` or null.")
    return int(value)


def _count_or_auto(key: str, value: Any) -> Any:
    if value in (None, "auto"):
        return value
    if not str(value).isdecimal() or int(value) < 1:
        raise InputError(f"{key} is {value}. Set it to 1 or more, or to auto.")
    return int(value)


@dataclass
class HalvingConfig:
    first_steps: int | None = None
    factor: int = 3

    def __post_init__(self) -> None:
        _at_least(1, "halving.", self, "first_steps")
        _at_least(2, "halving.", self, "factor")


@dataclass
class Objective:
    metric: str | None
    mode: str

    def __post_init__(self) -> None:
        _one_of(("max", "min"), "objective.mode", self.mode)


@dataclass
class EvalConfig:
    batch_size: Any  # A size that is `auto` is a number by the time that the engine sees it.
    workers: int
    precision: Any  # None follows training's.
    limit: int | None
    strategy: str | None = None
    split: str = "eval"

    def __post_init__(self) -> None:
        _one_of(("eval", "test"), "eval.split", self.split)
        self.batch_size = _count_or_auto("eval.batch_size", self.batch_size or 0)
        _at_least(1, "eval.", self, "limit")
        _at_least(0, "eval.", self, "workers")
        _one_of(PRECISIONS, "eval.precision", self.precision or "fp32")
        if self.strategy is not None:
            _one_of(STRATEGIES, "eval.strategy", self.strategy)


@dataclass
class ScheduleConfig:
    shape: str
    warmup_steps: int = 0
    final_ratio: float = 0.0
    decay_ratio: float = 0.2  # the share of the run over which `wsd` decays
    warmup_ratio: float | None = None  # of the run. Either of these replaces `warmup_steps`.
    warmup_epochs: float | None = None

    def __post_init__(self) -> None:
        _one_of(("cosine", "linear", "constant", "wsd"), "schedule.shape", self.shape)
        _at_least(0, "schedule.", self, "warmup_steps warmup_epochs final_ratio")
        if not 0 <= (self.warmup_ratio or 0) <= 1:
            raise InputError(f"schedule.warmup_ratio is {self.warmup_ratio}. Give 0 to 1.")
        if self.warmup_ratio is not None and self.warmup_epochs is not None:
            raise InputError(
                "Both schedule.warmup_ratio and schedule.warmup_epochs are set. Set one to null."
            )
        if not 0 <= self.decay_ratio <= 1:
            raise InputError(f"schedule.decay_ratio is {self.decay_ratio}. Give 0 to 1.")


@dataclass
class GuardConfig:
    weights: bool = True
    data: bool = True
    frozen: bool = True
    passes: bool = True
    finite: bool = True
    resume: bool = True


@dataclass
class TrainConfig:
    max_steps: int | None
    epochs: int | None
    batch_size: int
    micro_batch_size: Any
    drop_last: bool
    workers: int
    precision: str
    clip_grad: float | None
    compile: bool
    strategy: str
    activation_checkpointing: bool
    exact: bool
    exact_lanes: int
    init_from: str | None
    freeze: list[str]
    groups: list[dict[str, Any]]
    ema: float | None
    patience: int | None
    log_every: int
    eval_every: Any  # steps, "epoch" or None
    checkpoint_every: Any
    keep_checkpoints: int
    overfit: bool
    detect_anomaly: bool
    profile: bool
    checkpoint_minutes: float | None = None
    max_bad_samples: int = 0
    max_bad_steps: int = 0
    spike_factor: float | None = None
    ema_warmup: bool = False
    test: bool = True
    micro_batch_tokens: Any = None

    def __post_init__(self) -> None:
        self.eval_every = _interval("train.eval_every", self.eval_every)
        self.checkpoint_every = _interval("train.checkpoint_every", self.checkpoint_every)
        _at_least(1, "train.", self, "max_steps epochs batch_size exact_lanes")
        self.micro_batch_size = _count_or_auto("train.micro_batch_size", self.micro_batch_size)
        self.micro_batch_tokens = _count_or_auto(
            "train.micro_batch_tokens", self.micro_batch_tokens
        )
        _at_least(1, "train.", self, "patience log_every keep_checkpoints")
        _at_least(0, "train.", self, "workers clip_grad")
        _at_least(0, "train.", self, "max_bad_samples max_bad_steps")
        _one_of(PRECISIONS, "train.precision", self.precision)
        _one_of(STRATEGIES, "train.strategy", self.strategy)
        if self.max_steps is None and self.epochs is None:
            raise InputError("The run has no length. Set train.max_steps or train.epochs.")
        if self.ema is not None and not 0 <= self.ema < 1:
            raise InputError(f"train.ema is {self.ema}. Give a decay below 1, such as 0.999.")
        if self.checkpoint_minutes is not None and not self.checkpoint_minutes > 0:
            raise InputError(
                f"train.checkpoint_minutes is {self.checkpoint_minutes}. Give a positive number, "
                "or null."
            )
        if self.spike_factor is not None and not self.spike_factor > 1:
            raise InputError(
                f"train.spike_factor is {self.spike_factor}. Give a multiple above 1, such as 10, "
                "or null."
            )
        if not all(isinstance(group.get("match"), str) for group in self.groups):
            raise InputError("Each of train.groups needs a pattern: {match: 'head.*', lr: 0.01}.")
        if self.exact and "auto" in (self.micro_batch_size, self.micro_batch_tokens):
            raise InputError(
                "train.exact cannot hold with auto, since a micro-batch's size is part of its "
                "result. Give train.micro_batch_size or train.micro_batch_tokens a number."
            )
        if self.strategy == "fsdp" and self.exact:
            raise InputError(
                "train.exact cannot hold with train.strategy=fsdp, whose sums follow the number "
                "of ranks. Use train.strategy=ddp or train.exact=false."
            )
        if self.strategy == "fsdp" and self.precision == "fp16":
            raise InputError("train.strategy=fsdp has no loss scaling. Use train.precision=bf16.")

    def steps_for(self, samples: int, size: int | None = None) -> int:
        """How many batches so many samples make. `size` is by default the batch size."""
        size = size or self.batch_size
        return samples // size if self.drop_last else math.ceil(samples / size)


@dataclass
class Settings:
    seed: int
    threads: Any
    objective: Objective
    eval: EvalConfig
    guards: GuardConfig = field(default_factory=GuardConfig, kw_only=True)
    weights_entry: str | None = field(default=None, kw_only=True)
    tf32: bool | None = field(default=None, kw_only=True)
    cudnn_benchmark: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _at_least(0, "", self, "seed")
        self.threads = _count_or_auto("threads", self.threads or 0)
        self.eval.precision = self.eval.precision or "fp32"
        self.automatic: list[str] = []  # the sizes that were `auto`


@dataclass
class TrainSettings(Settings):
    train: TrainConfig
    schedule: ScheduleConfig = field(default_factory=lambda: ScheduleConfig("constant"))
    resume: str | None = None
    fork: str | None = None

    def __post_init__(self) -> None:
        self.eval.precision = self.eval.precision or self.train.precision
        super().__post_init__()
        if self.train.exact and self.threads == "auto":  # Its bits must not follow the machine.
            self.threads = 1
        if self.eval.split != "eval":
            raise InputError(
                "eval.split is for evaluate.py, since training must choose nothing by the test "
                "set. Leave it out: test_data() is scored when training ends."
            )
        if self.train.patience and not self.objective.metric:
            raise InputError("train.patience needs a metric to watch. Set objective.metric.")
        if self.train.exact and self.cudnn_benchmark:
            raise InputError(
                "train.exact cannot hold with cudnn_benchmark, which picks kernels by the clock. "
                "Set one of them to false."
            )


@dataclass
class EvalSettings(Settings):
    checkpoint: str | None = None
    predictions: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.predictions and self.eval.limit:
            raise InputError("predictions= scores the whole file. Set eval.limit=null.")
