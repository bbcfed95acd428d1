"""What a person sees of a running loop, and where its time goes."""

import logging
import resource
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from muster import dist
from muster.engine.batches import Batch

from .observer import Observer
from .step import Step

log = logging.getLogger(__name__)
T = TypeVar("T")

LINE_SECONDS = 5.0  # between plain lines, and between updates of result.json
MOST_SHOWN = 12  # metrics in a line


def describe(values: Mapping[str, Any]) -> str:
    """The first few values, as one line."""
    texts = {key: f"{v:.4g}" if isinstance(v, float) else v for key, v in values.items()}
    shown = [f"{key} {text}" for key, text in texts.items()][:MOST_SHOWN]
    rest = len(values) - len(shown)
    return "  ".join([*shown, f"and {rest} more"] if rest else shown)


class Progress:
    """On rank 0, a bar on a terminal, or a line now and then in a file."""

    def __init__(self, name: str, unit: str, done: int, total: int, brief: bool = False) -> None:
        self.name = name
        self.unit = unit
        self.first = done
        self.total = total
        self.shown = dist.is_main_process()
        self.bar = None
        if self.shown and sys.stdout.isatty() and sys.stderr.isatty():
            options: dict[str, Any] = {"dynamic_ncols": True, "leave": not brief, "delay": brief}
            self.bar = tqdm(None, name, total, unit=unit, initial=done, **options)
        self.epoch: int | None = None
        self.started = time.monotonic()
        self.next_line = self.started + (LINE_SECONDS if brief else 0)

    def set_epoch(self, epoch: int) -> None:
        if self.bar is not None and epoch != self.epoch:
            self.bar.set_description(f"{self.name} epoch {epoch}", refresh=False)
        self.epoch = epoch

    def show(
        self,
        done: int,
        values: Mapping[str, Any] | None = None,
        speed: Mapping[str, float] | None = None,
    ) -> None:
        """Moves the bar. With `values`, it writes a line instead if one is due."""
        pace = ""
        if speed and "samples_per_second" in speed:
            samples = speed["samples_per_second"]
            rounded = f"{samples:.0f}" if samples >= 100 else f"{samples:.3g}"
            pace = f"{rounded} samples/s  peak memory {speed['peak_memory_mb']:.0f} MB"
        if self.bar is not None:
            if values:
                self.bar.set_postfix_str(f"{pace}, {describe(values)}", refresh=False)
            self.bar.update(done - self.bar.n)
        elif self.shown and values is not None and (now := time.monotonic()) >= self.next_line:
            self.next_line = now + LINE_SECONDS
            rate = (done - self.first) / (now - self.started)
            eta = tqdm.format_interval((self.total - done) / rate)
            values = values if self.epoch is None else {"epoch": self.epoch, **values}
            where = f"{self.name} {self.unit} {done}/{self.total}  {describe(values)}".strip()
            log.info(f"{where}  {rate:.3g} {self.unit}/s  ETA {eta}  {pace}".strip())

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class Stopwatch(Observer):
    """Each lap's time goes to one account."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("data", "compute", "wait", "save", "eval"), 0.0)
        self.last = time.perf_counter()

    def lap(self, account: str | None) -> None:
        """Books the time since the last lap."""
        now = time.perf_counter()
        if account:
            self.seconds[account] += now - self.last
        self.last = now

    def before_step(self, batch: Batch, step: Step) -> None:
        self.lap("data")

    def after_step(self, step: Step) -> None:
        self.lap("compute")

    def after_evaluation(self, step: Step) -> None:
        self.lap("eval")


class Speedometer(Observer):
    """Samples a second over all ranks, and the most memory that this rank has held."""

    def __init__(self, watch: Stopwatch, device: torch.device) -> None:
        self.watch = watch
        self.device = device
        self.samples = 0
        self.seconds = 0.0

    def after_step(self, step: Step) -> None:
        self.samples += step.samples

    def read(self) -> dict[str, float]:
        """The speed since the last reading, without the time of evaluations and saves."""
        seconds = sum(self.watch.seconds[account] for account in ("data", "compute", "wait"))
        speed = {"peak_memory_mb": self.peak_bytes() / 1e6}
        if self.samples:
            speed["samples_per_second"] = self.samples / (seconds - self.seconds)
        self.samples = 0
        self.seconds = seconds
        return speed

    def peak_bytes(self) -> int:
        """On the device; or in this process, where the device's backend keeps no count."""
        if self.device.type != "cpu":
            with suppress(RuntimeError):
                if peak := torch.accelerator.max_memory_allocated(self.device):
                    return peak
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else 1024 * peak


def profiled(steps: Iterator[T], folder: Path) -> Iterator[T]:
    """Passes `steps` on, and writes a trace of the fifth to the ninth."""
    folder.mkdir(parents=True, exist_ok=True)
    trace = str(folder / f"rank{dist.get_rank()}.json")
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=2, warmup=2, active=5, repeat=1),
        on_trace_ready=lambda profile: profile.export_chrome_trace(trace),
        record_shapes=True,
    ) as profiler:
        for step in steps:
            yield step
            profiler.step()
