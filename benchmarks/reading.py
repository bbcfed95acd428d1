"""Reading shuffled shards, beside webdataset, wids, HF datasets and Zephon, and how it scales.

Every side reads the same unconverted files, in one process, and must give every record once, in
batches of the same decoded samples. The time is that process's CPU time, over all its threads,
with the files in the page cache. It leaves out imports and a first, untimed epoch, in which each
side builds whatever index it wants. Muster's includes all seeding, as in training.
"""

import io
import json
import multiprocessing
import os
import random
import shutil
import tarfile
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import harness
import pyarrow
import pyarrow.parquet

from muster.data import Records
from muster.engine import Task
from muster.engine.batches import Batches as MusterBatches
from muster.engine.train import make_batches

RECORDS = 20_000
SHARD_RECORDS = 5_000
ROW_GROUP = 1_000
BATCH = 64
BUFFER = 2_000  # of the peers that shuffle in one
# A little more than a window, below which the memory for reading still grows with the data.
TENTH = {"tar": 35_000, "jsonl": 70_000, "parquet": 70_000}
FORMATS = {"tar": "tar", "jsonl": "JSON Lines", "parquet": "Parquet"}

Sample = tuple[int, str]
Batches = Iterable[list[Sample]]
Side = Callable[[list[str]], Batches]
Rows = Iterator[harness.Row]


@contextmanager
def corpus(kind: str, records: int) -> Iterator[list[str]]:
    """Shards of records with a number and 200 characters of text, and an empty cache."""
    draw = random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        os.environ["MUSTER_CACHE"] = f"{name}/cache"
        os.environ["HF_HOME"] = f"{name}/hf"
        Path(name, "data").mkdir()
        files = []
        for first in range(0, records, SHARD_RECORDS):
            numbers = range(first, first + SHARD_RECORDS)
            files.append(f"{name}/data/{first:09}.{kind}")
            write(files[-1], [{"cls": n, "txt": draw.randbytes(100).hex()} for n in numbers])
        yield files


def write(file: str, rows: list[dict[str, Any]]) -> None:
    if file.endswith(".jsonl"):
        Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif file.endswith(".parquet"):
        table = pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, file, row_group_size=ROW_GROUP)
    else:
        with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT) as tar:
            for row in rows:
                for extension, value in row.items():
                    content = str(value).encode()
                    member = tarfile.TarInfo(f"{row['cls']:09}.{extension}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def decode(record: dict[str, Any]) -> Sample:
    text = record["txt"]
    return int(record["cls"]), text if isinstance(text, str) else text.decode()


def batched(samples: Iterable[Sample]) -> Batches:
    iterator = iter(samples)
    while batch := list(islice(iterator, BATCH)):
        yield batch


def sampler_of(data: Any, collate: Callable[[list[Any]], Any] = list) -> MusterBatches:
    task: Any = Task()
    task.collate = collate
    cfg = harness.train_config(batch_size=BATCH)
    batches = make_batches(task, data, cfg, 0, lambda size, lengths: [range(size)])
    batches.find_length()
    return batches


def epoch_of(sampler: MusterBatches) -> Batches:
    return (sampler.fetch(done).micro_batches[0].data for done in range(sampler.max_steps))


def muster(files: list[str]) -> Batches:
    return epoch_of(sampler_of(Records(files, decode)))


def muster_by_batch(files: list[str]) -> Batches:
    return epoch_of(sampler_of(Records(files), lambda records: list(map(decode, records))))


def webdataset(files: list[str]) -> Batches:
    from webdataset import WebDataset

    return batched(WebDataset(files, shardshuffle=len(files)).shuffle(BUFFER).map(decode))


def wids(files: list[str]) -> Batches:
    """With its own sampler, which shuffles in chunks, and no copy of the files."""
    from wids import ChunkedSampler, ShardListDataset

    shards = [{"url": file, "nsamples": SHARD_RECORDS} for file in files]
    data = ShardListDataset(shards, localname=str, keep=True, transformations=[])
    order = ChunkedSampler(data, chunksize=BUFFER, shufflefirst=True)
    records = (data[index] for index in order)
    return batched(decode({"cls": r[".cls"].read(), "txt": r[".txt"].read()}) for r in records)


def hf_stream(files: list[str]) -> Any:
    """Streaming, since it would otherwise convert the files."""
    import datasets

    builders = {".tar": "webdataset", ".jsonl": "json", ".parquet": "parquet"}
    builder = builders[Path(files[0]).suffix]
    data = datasets.load_dataset(builder, data_files=files, split="train", streaming=True)
    return data.shuffle(seed=0, buffer_size=BUFFER)


def hf_datasets(files: list[str]) -> Batches:
    return batched(map(decode, hf_stream(files)))


def hf_datasets_by_batch(files: list[str]) -> Batches:
    """Its quickest form: Arrow makes each batch, as columns."""
    for columns in hf_stream(files).iter(BATCH):
        pairs = zip(columns["cls"], columns["txt"], strict=True)
        yield [decode({"cls": number, "txt": text}) for number, text in pairs]


def zephon(files: list[str]) -> Batches:
    """On its inline runner, which spends no time on threads and queues."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    data = Dataset.from_path("data", str(Path(files[0]).parent))
    source = StaticMixtureWorkSource(
        [data], {"data": 1.0}, chunk_size=BUFFER, shuffle_within_shard=True
    )
    pipeline = Pipeline(source).options(runner="inline")
    return batched(decode(record.payload) for record in pipeline)


PEERS = {
    "tar": {"webdataset": webdataset, "wids": wids, "HF datasets": hf_datasets},
    "jsonl": {"HF datasets": hf_datasets, "Zephon": zephon},
    "parquet": {"HF datasets": hf_datasets, "Zephon": zephon},
}


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that no side inherits another's threads, garbage or caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def cpu_seconds(work: Callable[[], Any]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def second_epoch(side: Side, files: list[str]) -> float:
    numbers = [number for batch in side(files) for number, _ in batch]
    assert sorted(numbers) == list(range(RECORDS)) != numbers, side
    return cpu_seconds(lambda: sum(map(len, side(files))))


def race(case: str, kind: str, ours: Side, peers: dict[str, Side], rounds: int) -> Rows:
    with corpus(kind, RECORDS) as files:
        sides = {"Muster": ours, **peers}
        runs = {name: partial(in_new_process, second_epoch, sides[name], files) for name in sides}
        seconds = harness.interleave(runs, rounds)
    rates = {name: RECORDS / median(seconds[name]) for name in sides}
    for peer in peers:
        target = 3 if peer == "webdataset" else 1
        note = f"{rates['Muster']:,.0f} and {rates[peer]:,.0f} records a CPU-second"
        yield harness.compare(case, peer, target, seconds["Muster"], seconds[peer], note=note)


def by_record(rounds: int) -> Rows:
    for kind, peers in PEERS.items():
        yield from race(f"Reading shuffled {FORMATS[kind]}", kind, muster, peers, rounds)


def by_batch(rounds: int) -> Rows:
    """Only these two formats, since Arrow does not read tar files."""
    for kind in ("jsonl", "parquet"):
        case = f"Reading shuffled {FORMATS[kind]}, decoded by the batch"
        yield from race(case, kind, muster_by_batch, {"HF datasets": hf_datasets_by_batch}, rounds)


def resume_seconds(make: Callable[[], Any], share: float) -> float:
    """From nothing to the first batch of a run that has done this share of an epoch."""

    def resume() -> None:
        sampler = sampler_of(make())
        sampler.fetch(int(share * sampler.max_steps))

    resume()
    return min(cpu_seconds(resume) for _ in range(7))


def resume_row(case: str, make: Callable[[], Any], rounds: int, **more: Any) -> harness.Row:
    sides = {share: partial(resume_seconds, make, float(share)) for share in ("0.9", "0.01")}
    late, early = harness.interleave(sides, rounds).values()
    # The two do the same work, so the target leaves room for noise only.
    return harness.compare(f"Resuming at 90% of {case}", "the same at 1%", 0.9, late, early, **more)


def index_seconds(files: list[str]) -> float:
    Records(files[0])  # for the imports
    shutil.rmtree(os.environ["MUSTER_CACHE"])
    return cpu_seconds(partial(Records, files))


def peak_megabytes(make: Callable[[], Any], samples: int) -> float:
    """The most that Python, numpy and Arrow hold while a run starts and reads so many samples."""
    tracemalloc.start()
    sampler = sampler_of(make())
    arrow = 0
    for done in range(samples // BATCH):
        sampler.fetch(done)
        arrow = max(arrow, pyarrow.total_allocated_bytes())
    return (tracemalloc.get_traced_memory()[1] + arrow) / 1e6


def scaling(rounds: int) -> Rows:
    for kind, name in FORMATS.items():
        with corpus(kind, 10 * TENTH[kind]) as files:
            tenth = files[: len(files) // 10]
            small = []
            large = []
            for _ in range(1 if kind == "tar" else rounds):  # Indexing tar files takes long.
                small.append(10 * in_new_process(index_seconds, tenth))
                large.append(in_new_process(index_seconds, files))
            index = sum(
                file.stat().st_size for file in Path(os.environ["MUSTER_CACHE"]).glob("*/*")
            )
            small_peak, large_peak = (
                in_new_process(peak_megabytes, partial(Records, some), 2 * TENTH[kind])
                for some in (tenth, files)
            )
            yield harness.compare(
                f"Indexing {10 * TENTH[kind]:,} records, {name}",
                "ten times a tenth of them",
                0.8,
                large,
                small,
                muster_mb=large_peak,
                peer_mb=small_peak,
                note=f"The memory is that of reading. The index has {index / 1e6:.2g} MB",
            )
            yield resume_row(f"an epoch of {name}", partial(Records, files, decode), rounds)


def any_size(rounds: int) -> Rows:
    make = partial(range, 10**10)
    peak = in_new_process(peak_megabytes, make, RECORDS)
    yield resume_row("ten billion samples", make, rounds, muster_mb=peak)


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    cases = (by_record, by_batch, scaling, any_size)
    harness.main({case.__name__: case for case in cases}, __doc__)
