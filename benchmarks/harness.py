"""What the benchmarks share: interleaved rounds, a ratio with its spread, and one row format."""

import argparse
import json
import mmap
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil
from omegaconf import OmegaConf

from muster.engine.config import TrainConfig
from muster.view.table import format_table

T = TypeVar("T")
ROOT = Path(__file__).resolve().parents[1]

# pip has compiled the peers' modules. Muster's would be compiled anew at every start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# In torchrun's own store, restarted ranks may find the addresses of the dead ones, and fail again.
os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"


@dataclass
class Row:
    """`ratio` is the peer's median time over Muster's, so above 1 Muster is faster."""

    case: str
    peer: str
    target: float | None  # the least ratio that meets it
    ratio: float
    low: float  # the worst and the best round
    high: float
    muster_seconds: float
    peer_seconds: float
    muster_mb: float | None = None
    peer_mb: float | None = None
    note: str = ""


def interleave(sides: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each round starts with another side, so that drift and caches favour none."""
    results: dict[str, list[T]] = {name: [] for name in sides}
    names = list(sides)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(sides[name]())
    return results


def compare(
    case: str,
    peer: str,
    target: float | None,
    ours: Sequence[float],
    theirs: Sequence[float],
    **more: Any,
) -> Row:
    """From the seconds that each side took in each round."""
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    a, b = statistics.median(ours), statistics.median(theirs)
    return Row(case, peer, target, b / a, min(ratios), max(ratios), a, b, **more)


def train_config(**keys: Any) -> TrainConfig:
    """The defaults of `train.*`, with these keys changed."""
    defaults: Any = OmegaConf.to_container(OmegaConf.load(ROOT / "conf" / "train.yaml").train)
    return TrainConfig(**defaults | keys)


def torchrun(ranks: int, restarts: int = 0) -> list[str]:
    """The start of a command that runs a script on loopback, as quickly as torchrun can."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    # By default it looks at its ranks ten times a second.
    command.append("--monitor-interval=0.01")
    if restarts:
        meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        return [*command, f"--max-restarts={restarts}", *meeting]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return [*command, f"--master-port={probe.getsockname()[1]}"]


def touch_free_memory(gigabytes: float) -> None:
    """Call it before each side. A virtual machine may hand its free memory back to the host, and
    the next use of it then takes up to ten times as long, by chance.
    """
    with mmap.mmap(-1, int(gigabytes * 1e9), flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, len(memory), mmap.PAGESIZE)))


def run_watched(command: Sequence[Any], **options: Any) -> tuple[float, float]:
    """A command's wall time, and its processes' peak memory in MB, with shared pages once."""
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options) as child:
        while True:
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.25)
                break
            with suppress(psutil.Error):
                family = [me := psutil.Process(child.pid), *me.children(recursive=True)]
                peak = max(peak, sum(one.memory_full_info().pss for one in family))
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return time.perf_counter() - began, peak / 1e6


def main(cases: Mapping[str, Callable[[int], Iterable[Row]]], description: str | None) -> None:
    """The command line of one benchmark file. Each case takes the number of rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(cases)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"no such case: {', '.join(unknown)}")
    rows = [asdict(row) for name in args.cases or cases for row in cases[name](args.rounds)]
    print(format_table(rows))
    if args.json:
        args.json.write_text(json.dumps(rows))
