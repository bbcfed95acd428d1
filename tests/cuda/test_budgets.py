"""Counts of syncs, launches, copies and collectives. `ARGS="-rP -k bare"` prints a step's."""

from collections import Counter

import pytest
from cuda import null_gpus as gpus
from cuda.null_gpus import between, in_step, of_kind
from cuda.test_tasks import TASKS

import support

QUIET = "train.max_steps=8 train.log_every=100 train.eval_every=null train.checkpoint_every=null"
WORDS = f"""task._target_=subjects.Words ~task.augment objective.metric=null {QUIET}
    train.batch_size=4 train.clip_grad=1 train.precision=bf16 guards.data=false"""
PARAMETERS = 6 * 12 + 6  # tensors


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_step_beside_a_bare_loop(tmp_path, strategy):
    env = gpus.environment(tmp_path / "bare", NULL_STALE=1)
    bare = support.ranks(2, gpus.HERE / "subjects.py", strategy, env=env)
    gpus.train(tmp_path / "run", 2, f"{WORDS} train.strategy={strategy}").ok()
    gpus.assert_ran(tmp_path / "run", 2)
    for rank in bare:
        rank.ok()
    for ours, theirs in zip(
        in_step(tmp_path / "run", 6), in_step(tmp_path / "bare", 6), strict=True
    ):
        counts = [Counter(event.kind for event in side) for side in (ours, theirs)]
        print(f"{strategy}: Muster {dict(counts[0])}, bare {dict(counts[1])}")
        assert counts[0]["sync"] == 0
        # A copy within the device takes a kernel's place.
        assert counts[0]["launch"] + counts[0]["copy"] <= 1.05 * (
            counts[1]["launch"] + counts[1]["copy"]
        )
        assert counts[0]["launch"] <= 1.05 * counts[1]["launch"]
        assert counts[0]["nccl"] <= counts[1]["nccl"] + 1

        arrivals = [copy for copy in of_kind(ours, "copy") if "device->device" not in copy]
        assert all("pinned->device" in copy for copy in arrivals)
        if strategy == "ddp":  # FSDP sends tables of its own.
            assert len(arrivals) == 2 and not any("stream=0 " in copy for copy in arrivals)


@pytest.mark.parametrize("kind", ["transformer", "unused"])
def test_all_reduces_overlap_the_backward_pass(tmp_path, kind):
    gpus.train(tmp_path / "run", 2, f"{WORDS} +task.kind={kind}").ok()
    for step in in_step(tmp_path / "run", 2):
        products = [place for place, event in enumerate(step) if "cublas" in event.detail]
        assert len(of_kind(step[: products[-1]], "nccl")) >= 1


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("language_model", "train.precision=bf16"),
        ("chat", ""),
        ("preference", "train.precision=bf16"),
        ("retrieval", ""),
        ("digits", "train.precision=fp16 train.exact=true train.ema=0.5 train.workers=1"),
    ],
)
def test_a_step_that_is_not_logged_never_waits(tmp_path, task, options):
    keys = f"{TASKS[task](tmp_path)} {options} {QUIET} train.batch_size=4 eval.limit=1"
    keys += " train.drop_last=true"  # A rank that a short batch leaves idle has to catch up.
    gpus.train(tmp_path / "run", 2, keys).ok()
    for step in in_step(tmp_path / "run", 6):
        if task == "retrieval":  # transformers' BERT looks at its mask.
            assert len(of_kind(step, "sync")) <= 1
        else:
            assert not of_kind(step, "sync")
        if task == "language_model":
            assert any("flash_fwd" in name for name in of_kind(step, "launch"))


def test_a_save_is_cheap(tmp_path):
    """It is compared with one that has no guard on the weights."""
    keys = f"{WORDS} train.checkpoint_every=5 guards.passes=false optim.lr=0"
    saves = {}
    for guarded in ("false", "true"):
        gpus.train(tmp_path / guarded, 2, f"{keys} guards.weights={guarded}").wait()
        ranks = [own for own in gpus.events(tmp_path / guarded).values() if of_kind(own, "mark")]
        saves[guarded] = [between(own, "the end of step 2", "step 3") for own in ranks]
        pinned = [int(one[6:]) for own in ranks for one in of_kind(own, "pin")]
        if guarded == "false":
            state = (tmp_path / "false/checkpoints/step_00000005/rank0.safetensors").stat().st_size
            assert 0.99 * state <= sum(pinned) <= 1.1 * state
    for without, guarded in zip(*saves.values(), strict=True):
        assert len(of_kind(guarded, "sync")) == len(of_kind(without, "sync")) + 1
        assert (
            len(of_kind(guarded, "launch")) <= len(of_kind(without, "launch")) + 3 * 4 * PARAMETERS
        )


def test_evaluation_in_shards_gathers_by_the_block_in_the_precision_of_training(tmp_path):
    gpus.train(tmp_path / "run", 1, f"{WORDS} train.max_steps=1").ok()
    assert support.result(tmp_path / "run")["metrics"]["bits"] == 16
    keys = f"checkpoint={tmp_path}/run eval.strategy=fsdp"
    gpus.evaluate(tmp_path / "e", 2, keys).ok()
    assert support.result(tmp_path / "e")["metrics"]["bits"] == 16
    for own in gpus.events(tmp_path / "e").values():
        sizes = [int(one.rpartition("=")[2]) for one in of_kind(own, "nccl") if "AllGather" in one]
        blocks = [size for size in sizes if size > 1 << 20]
        # Half of a block's 12 squares, at two bytes each.
        assert not sizes or blocks == [pytest.approx(12 * 512**2, rel=0.01)] * 6
        assert len(sizes) <= 6 + 2 + 2
    from safetensors import safe_open

    assert safe_open(tmp_path / "run/model.safetensors", "pt").metadata()["format"] == "pt"


@pytest.mark.parametrize(("exact", "expected"), [("false", 0), ("true", 1)])
def test_an_rnns_dropout_state_is_built_again_only_in_exact_mode(tmp_path, exact, expected):
    keys = f"{WORDS} +task.kind=recurrent train.exact={exact} train.exact_lanes=1"
    gpus.train(tmp_path / "run", 1, f"{keys} train.precision=fp32").ok()
    (step,) = in_step(tmp_path / "run", 6)
    assert sum("cudnnSetDropoutDescriptor" in name for name in of_kind(step, "launch")) == expected
    (other,) = in_step(tmp_path / "run", 5)
    assert len({mark for mark in of_kind(step + other, "mark") if "seed" in mark}) == 2
