"""`make test-gpu`: checks Muster on this machine's GPUs, and ends with a record of what passed.

It downloads nothing and needs no pytest. What this Python lacks, it takes from `make wheels`.
The exit status is 0 only if every check ran and passed.
"""

import argparse
import importlib
import importlib.util
import itertools
import multiprocessing
import os
import platform
import shutil
import signal
import sys
import tempfile
import time
import traceback
import zipfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

WHEELS = ROOT / "wheels"
ESSENTIAL = ("torch", "numpy", "safetensors", "yaml")
WANTED = ("hydra", "tqdm", "braceexpand", "transformers", "peft", "pycocotools", "pycocoevalcap")
PACKAGES = {"hydra": "hydra-core", "PIL": "pillow", "yaml": "pyyaml"}  # where the name is another
# The first case of each of these runs before all others: they show the most if time runs out.
TELLING = (
    "the_default_command",
    "ranks_join",
    "it_learns_what_the_cpu_does",
    "exact_mode_keeps_its_bits",
    "the_host_does_not_wait_between",
    "a_rank_that_the_backend_waits_for",
    "evaluation_gives",
)
STEP = "the_step_of_a_transformer_in_bf16"
SECONDS_A_CHECK = 180
SECONDS_TO_TIME = 120
CORES_A_CHECK = 2
GPU_BYTES_A_CHECK = 4e9  # for up to four processes


class OutOfTime(BaseException):
    """No `except Exception` in a check may swallow it."""


def all_checks():
    from gpu import cards

    for module in ("loops", "shipped", "ranks"):
        importlib.import_module(f"gpu.{module}")
    first = [next(one for one in cards.CHECKS if one.name.startswith(name)) for name in TELLING]
    # Then one case of each, before any second case.
    cases = defaultdict(itertools.count)
    rest = sorted(cards.CHECKS, key=lambda one: next(cases[one.function]))
    return first + [one for one in rest if one not in first]


def unpack(wheels, folder):
    """Lends this Python, and its children, each wheel of which it has no version."""
    for wheel in wheels.glob("*.whl"):
        if not any(metadata.distributions(name=wheel.name.partition("-")[0])):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
    if folder.exists():
        sys.path.append(str(folder))
        paths = os.environ.get("PYTHONPATH"), str(folder)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def lacking(modules):
    """The packages that would provide those of `modules` that this Python does not have."""
    absent = [module for module in modules if not importlib.util.find_spec(module)]
    return [PACKAGES.get(module, module) for module in absent]


def what_to_bring(packages):
    python = ".".join(platform.python_version_tuple()[:2])
    return (
        f"This Python lacks {', '.join(packages)}. Where there is internet, run "
        f"`make wheels ARGS={python}`, and bring the folder wheels/."
    )


def attempt(function, machine, folder, deadline, seconds):
    """Runs a check, and ends all that it started. Returns its outcome, and what it has to say."""
    import support

    def give_up(*_):
        raise OutOfTime

    left = int(deadline - time.time())
    if left < 5:
        return "out of time", None
    folder.mkdir()
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(min(seconds, left))
    try:
        said = function(machine, folder)
    except (Exception, OutOfTime) as error:
        signal.alarm(0)
        outputs = [f"\n--- pid {one.pid}\n{one.output}" for one in support.started]
        (folder / "failure.txt").write_text(traceback.format_exc() + "".join(outputs))
        if isinstance(error, OutOfTime):
            return ("out of time", None) if left < seconds else ("failed", f"took over {seconds} s")
        last_line = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
        return "failed", f"{last_line[:200]}\n    see {folder / 'failure.txt'}"
    finally:
        signal.alarm(0)
        while support.started:
            support.started.pop().kill()
    shutil.rmtree(folder, ignore_errors=True)
    return "passed", said


def find_machine(simulated):
    """The machine, a description of it, and how many checks it can run at once."""
    import torch
    from gpu import cards

    from muster.dist import devices

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    at_once = max(cores // CORES_A_CHECK, 1)
    if simulated:
        return cards.Machine("sim"), f"the simulated device (no GPU), {cores} cores", at_once
    count = torch.cuda.device_count()
    if not count:
        error = devices.unusable("make test-gpu needs a CUDA GPU")
        sys.exit(str(error).replace(devices.USE_THE_CPU, "ARGS=--simulated needs no GPU."))
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    gpu = torch.cuda.get_device_properties(0)
    hardware = f"{count} x {gpu.name}, driver {devices.nvidia_driver()}, CUDA {torch.version.cuda}"
    at_once = max(min(at_once, int(gpu.total_memory / GPU_BYTES_A_CHECK), 8), 1)
    return cards.Machine("cuda", names[:count]), f"{hardware}, {cores} cores", at_once


def describe_software():
    from muster.runs import provenance

    git = provenance.origin()["git"]
    commit = git["commit"][:7] if git["commit"] else "of no known commit"
    versions = [f"Python {platform.python_version()}", f"torch {metadata.version('torch')}"]
    return f"Muster {commit}{' with edits' if git['edited'] else ''}, {', '.join(versions)}"


def run_checks(checks, machine, folder, deadline, at_once):
    """Yields each check's name and outcome. Each of the pool's processes runs one at a time."""
    with ProcessPoolExecutor(at_once, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(attempt, check, machine, folder / str(number), deadline, SECONDS_A_CHECK)
            for number, check in enumerate(checks)
        ]
        try:
            for check, future in zip(checks, futures, strict=True):
                error = future.exception()  # The process itself died.
                yield check.name, *(("failed", repr(error)) if error else future.result())
        finally:
            pool.shutdown(cancel_futures=True)


def make_record(outcomes, header):
    """`outcomes` has the name, outcome and remark of each check."""
    by_outcome = defaultdict(list)
    for name, outcome, remark in outcomes:
        by_outcome[outcome].append((name, remark))
    record = [*header, f"Passed: {len(by_outcome['passed'])} of {len(outcomes)}"]
    record += [f"  {name}: {remark}" for name, remark in by_outcome["passed"] if remark]
    record += [f"FAILED {name}\n    {remark}" for name, remark in by_outcome["failed"]]
    if late := by_outcome["out of time"]:
        record.append(f"Out of time: {len(late)}. Give more, as with ARGS='--minutes 20'.")
    if left_out := by_outcome["not run"]:
        packages = sorted({package for _, needed in left_out for package in needed})
        record.append(f"Not run: {len(left_out)}. {what_to_bring(packages)}")
    return "\n".join(record)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only checks with one of these in their name")
    parser.add_argument("--simulated", action="store_true", help="use the simulated device")
    parser.add_argument("--minutes", type=float, default=7.5, help="then it stops; default: 7.5")
    parser.add_argument("--jobs", type=int, help="checks at once; default: by cores and memory")
    parser.add_argument("--out", type=Path, default=ROOT / "outputs" / "test-gpu")
    parser.add_argument("--wheels", type=Path, default=WHEELS, help="the folder of `make wheels`")
    args = parser.parse_args()
    began = time.time()
    deadline = began + 60 * args.minutes
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"{sys.executable} is older than Python 3.11. Name another with PYTHON=.")
    if lacking(["torch"]):
        sys.exit(f"{sys.executable} has no torch. Name another with PYTHON=.")
    lent = tempfile.TemporaryDirectory()
    unpack(args.wheels, Path(lent.name, "packages"))
    packages = lacking([*ESSENTIAL, *WANTED])
    print(what_to_bring(packages) if packages else "This Python lacks nothing.", flush=True)
    if lacking(ESSENTIAL):
        return 1

    from gpu import cards

    def is_chosen(name):
        return not args.words or any(word in name for word in args.words)

    machine, hardware, at_once = find_machine(args.simulated)
    step = cards.Check(STEP, measure_the_step, (), cards.TO_TRAIN, "slow")
    checks = [check for check in (step, *all_checks()) if is_chosen(check.name)]
    if args.simulated and not args.words:
        checks = [check for check in checks if check.simulated]
    if not checks:
        sys.exit(f"No check has {' or '.join(args.words)} in its name.")
    args.out.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_"), dir=args.out.resolve()))
    os.environ["MUSTER_CACHE"] = str(folder / "cache")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["SLURM_CONF"] = os.devnull
    outcomes = []

    def note(name, outcome, remark):
        outcomes.append((name, outcome, remark))
        print(f"{time.time() - began:4.0f} s  {outcome:11}  {name}", flush=True)

    for check in checks:
        if packages := lacking(check.needs):
            note(check.name, "not run", packages)
    checks = [check for check in checks if not lacking(check.needs)]
    if step in checks:  # First, while it has the GPU to itself.
        checks.remove(step)
        note(STEP, *attempt(step, machine, folder / "step", deadline, SECONDS_TO_TIME))
    for outcome in run_checks(checks, machine, folder, deadline, args.jobs or at_once):
        note(*outcome)

    when = f"{time.strftime('%Y-%m-%d')}, in {time.time() - began:.0f} s"
    record = make_record(outcomes, [f"{describe_software()}, {when}", f"On {hardware}"])
    listing = "\n".join(f"{outcome:11}  {name}" for name, outcome, _ in outcomes)
    failures = [f"\n=== {file}\n{file.read_text()}" for file in folder.glob("*/failure.txt")]
    (folder / "record.txt").write_text(f"{record}\n\n{listing}\n{''.join(failures)}")
    print(f"\n{record}\nThis record, with each check: {folder / 'record.txt'}")
    return int(any(outcome != "passed" for _, outcome, _ in outcomes))


def measure_the_step(machine, folder):
    from gpu import timing

    return timing.measure(machine, folder, rounds=3 if machine.kind == "cuda" else 1)


if __name__ == "__main__":
    sys.exit(main())
