"""The training and evaluation loops on CUDA."""

import pytest
from engine.toys import INTERRUPTED, ROUGH, assert_close, assert_identical, column
from gpu.cards import codes, evaluate, ok, train

from engine import toys
from support import lines, result

pytestmark = pytest.mark.gpu


def kill_and_continue(folder, ranks, *overrides, then=None, call=10):
    killed = train(folder, ranks, "task=toy", *overrides, FAULT=f"loss {call} {ranks - 1} SIGKILL")
    assert codes(killed)[-1] == -9, killed[-1].output
    ok(train(folder, then or ranks, "task=toy", *overrides))
    assert 0 < result(folder)["starts"][-1]["step"] < result(folder)["step"]


@pytest.mark.parametrize(
    ("ranks", "options", "tolerance"),
    [
        (1, "train.workers=2 eval.workers=1", 1e-4),
        (1, "train.precision=bf16", 0.02),
        (2, "train.precision=fp16", 0.02),
        (2, "train.compile=true", 1e-3),
        (2, "train.strategy=fsdp train.activation_checkpointing=true", 1e-4),
        (3, "train.workers=1", 1e-4),
    ],
)
def test_it_learns_what_the_cpu_does_across_a_kill(tmp_path, unbroken, ranks, options, tolerance):
    same = "optim=sgd", "train.micro_batch_size=5"
    kill_and_continue(tmp_path, ranks, *same, *options.split(), call=8)
    assert_close(tmp_path, unbroken(1, *same), tolerance)


def test_buckets_travel_while_backward_goes_on(tmp_path, unbroken):
    options = "model._target_=toy.Wide", "model.branches=true", "train.max_steps=5"
    ok(train(tmp_path, 2, "task=toy", *options, "train.micro_batch_size=2"))
    assert_close(tmp_path, unbroken(1, *options))


def test_a_run_moves_between_the_gpu_and_the_cpu(tmp_path, unbroken):
    options = "train.ema=0.5", "train.clip_grad=0.1", "model.tied=true", "task.pause=0.15"
    stop = "loss 3 0 SIGTERM"
    sharded = train(tmp_path, 2, "task=toy", *options, "train.strategy=fsdp", FAULT=stop)
    assert codes(sharded) == [INTERRUPTED] * 2, sharded[0].output
    assert toys.train(tmp_path, 1, *options, fault=stop).wait().code == INTERRUPTED
    ok(train(tmp_path, 2, "task=toy", *options, "train.strategy=fsdp"))
    assert len({start["step"] for start in result(tmp_path)["starts"]}) == 3
    assert_close(tmp_path, unbroken(1, *options))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_exact_mode_gives_the_same_bits_after_a_kill_and_on_more_ranks(tmp_path, precision):
    options = *ROUGH, "train.exact=true", "train.ema=0.5", "model.transposed=true"
    options += (f"train.precision={precision}",)
    whole = train(tmp_path / "whole", 1, "task=toy", *options)
    kill_and_continue(tmp_path / "run", 2, *options, then=3, call=16)
    ok(whole)
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_exact_mode_holds_for_convolutions(tmp_path):
    runs = [train(tmp_path / str(n), n, "train.exact=true", "train.max_steps=20") for n in (1, 2)]
    ok(runs[0] + runs[1])
    assert_identical(tmp_path / "1", tmp_path / "2")


def test_predictions_are_the_same_on_more_ranks(tmp_path, unbroken):
    runs = [evaluate(tmp_path / str(n), n, f"checkpoint={unbroken(1)}") for n in (1, 3)]
    ok(runs[0] + runs[1])
    assert lines(tmp_path / "1/predictions.jsonl") == lines(tmp_path / "3/predictions.jsonl")
    assert result(tmp_path / "3")["metrics"] == pytest.approx(result(unbroken(1))["metrics"], 1e-4)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, "train.workers=1"),
        (1, "train.precision=fp16"),
        (2, "train.precision=bf16 train.micro_batch_size=3"),
        (2, "train.exact=true train.exact_lanes=4"),
        (2, "train.strategy=fsdp"),
    ],
)
def test_the_host_does_not_wait_between_logged_steps(tmp_path, ranks, options):
    quiet = "train.log_every=14", "train.eval_every=null", "train.checkpoint_every=null"
    task = "task=toy", "task._target_=toy.ForbidsSyncs", "model.rough=true", "task.samples=40"
    ok(
        train(
            tmp_path, ranks, *task, *quiet, "train.clip_grad=1", "train.ema=0.9", *options.split()
        )
    )
    assert column(tmp_path, "step") == [14]


def test_a_wait_would_be_noticed(tmp_path):
    (rank,) = train(tmp_path, 1, "task=toy", "task._target_=toy.ForbidsSyncs")
    assert "synchronizing CUDA operation" in rank.wait().stderr
