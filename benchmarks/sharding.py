"""A rank's memory when LoRA is trained on a model in shards, from the command to the final weights.

Accelerate and Lightning have no FSDP on a CPU, so the peer is a bare `fully_shard` loop, which
builds on the meta device and loads its own rows as torchtitan does. See also estimating.py.
"""

import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import harness
import peft
import torch
import torch.distributed as td
import torch.distributed.checkpoint as dcp
from tokenizers.pre_tokenizers import ByteLevel
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, GPT2Tokenizer, LlamaConfig, LlamaForCausalLM

from muster import cli
from muster.dist.monitor import network

# Without the first, glibc keeps freed blocks, and a process seems to hold what it once held.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1048576", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
ENVIRONMENT["THP_MEM_ALLOC_ENABLE"] = "1"  # Fresh memory is then less slow to touch.
LARGE = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 4096}
LARGE |= {"num_hidden_layers": 20, "num_attention_heads": 8}
TINY = {"vocab_size": 257, "hidden_size": 16, "intermediate_size": 32}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 2}
CONTEXT = 16  # tokens in a sample: so few that the weights are what takes memory
STEPS = 1
TARGET = 0.6  # of the model's weights

Side = Callable[[Path, Path, int], None]


def write_model(folder: Path, sizes: dict[str, int]) -> None:
    """A Llama of random fp32 weights, with a tokenizer and a text."""
    letters = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    GPT2Tokenizer({letter: n for n, letter in enumerate(letters)}, []).save_pretrained(folder)
    LlamaForCausalLM(LlamaConfig(**sizes)).save_pretrained(folder)
    (folder / "text.txt").write_text("Each rank reads only its own rows. " * 100)


def muster(model: Path, run: Path, ranks: int) -> None:
    os.environ["MUSTER_CACHE"] = str(run.with_name("cache"))
    sys.argv = ["train.py", "experiment=lora", "train.strategy=fsdp", "dist.device=cpu"]
    sys.argv += [f"model.name={model}", f"data.text={model}/text.txt", f"hydra.run.dir={run}"]
    sys.argv += [f"train.max_steps={STEPS}", f"train.batch_size={ranks}", f"task.context={CONTEXT}"]
    sys.argv += ["model.lora.fan_in_fan_out=false", "eval.batch_size=1", f"eval.limit={ranks}"]
    if cli.run("train"):
        raise RuntimeError("The run failed.")


def bare_loop(folder: Path, run: Path, ranks: int) -> None:
    td.init_process_group("gloo")
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        base = LlamaForCausalLM(config)
        model = peft.get_peft_model(base, peft.LoraConfig(r=8))
    for module in [base.model.embed_tokens, *base.model.layers, base.lm_head, model]:
        fully_shard(module)
    model.to_empty(device="cpu")
    base.model.rotary_emb = type(base.model.rotary_emb)(config)  # No file holds its buffers.
    state = {name.replace(".base_layer", ""): value for name, value in base.state_dict().items()}
    stored = {name: value for name, value in state.items() if "lora_" not in name}
    dcp.load(stored, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.detach().to_local().normal_(std=0.01)

    optimizer = torch.optim.AdamW(trained)
    tokens = torch.randint(256, (1, CONTEXT))
    for _ in range(STEPS):
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        assert model.eval()(input_ids=tokens, labels=tokens, use_cache=False).loss.isfinite()
    dcp.save(model.state_dict(), checkpoint_id=run)
    td.destroy_process_group()


def fork(work: Callable[[], None], **environment: object) -> int:
    """Starts `work` in a child, which shares this process's imports. Returns its pid."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        os.environ.update({name: str(value) for name, value in environment.items()})
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def peak_of(pid: int) -> float:
    """Waits for a child. Returns the most memory that it ever had resident, in MB."""
    _, status, usage = os.wait4(pid, 0)
    if status:
        raise RuntimeError(f"Process {pid} failed.")
    return usage.ru_maxrss * 1024 / 1e6


def run_ranks(side: Side, model: Path, ranks: int) -> tuple[float, float]:
    """The seconds that a run takes, and the highest peak of its ranks."""
    with network.listen("127.0.0.1") as listener:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": listener.getsockname()[1]}
    place |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as scratch:
        work = partial(side, model, Path(scratch, "run"), ranks)
        began = time.perf_counter()
        pids = [fork(work, RANK=rank, LOCAL_RANK=rank, **place) for rank in range(ranks)]
        peak = max(map(peak_of, pids))
        seconds = time.perf_counter() - began
    print(f"{side.__name__}, {model.name} model, {ranks} ranks: {peak:,.0f} MB", flush=True)
    return seconds, peak


def lora(ranks: int, rounds: int) -> Iterator[harness.Row]:
    with tempfile.TemporaryDirectory() as scratch:
        large = Path(scratch, "large")
        tiny = Path(scratch, "tiny")
        peak_of(fork(partial(write_model, large, LARGE)))
        peak_of(fork(partial(write_model, tiny, TINY)))
        weights = sum(file.stat().st_size for file in large.glob("*.safetensors")) / 1e6
        sides = {"Muster": muster, "peer": bare_loop}
        floors = {name: run_ranks(side, tiny, ranks)[1] for name, side in sides.items()}
        runs = {name: partial(run_ranks, side, large, ranks) for name, side in sides.items()}
        results = harness.interleave(runs, rounds)

    seconds = {name: [time for time, _ in results[name]] for name in sides}
    added = {
        name: statistics.median(mb for _, mb in results[name]) - floors[name] for name in sides
    }
    share = added["Muster"] / weights
    yield harness.compare(
        f"LoRA on {weights / 1e3:.2f} GB in shards, {ranks} ranks",
        "fully_shard",
        None,
        seconds["Muster"],
        seconds["peer"],
        muster_mb=added["Muster"],
        peer_mb=added["peer"],
        note=f"a rank adds {share:.2f} of the weights, the peer's {added['peer'] / weights:.2f}; "
        f"the target of {TARGET} is {'met' if share <= TARGET else '**missed**'}",
    )


if __name__ == "__main__":
    if not ENVIRONMENT.items() <= os.environ.items():  # They count only at a program's start.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ENVIRONMENT)
    harness.main({"four": partial(lora, 4), "eight": partial(lora, 8)}, __doc__)
