"""The training loop against a plain one, on any number of ranks, and its options."""

import fcntl
import json
import math
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
import torch
from engine.toys import (
    ROUGH,
    assert_close,
    assert_identical,
    checkpoints,
    column,
    evaluate,
    kill_and_continue,
    slow,
    tensors,
    traced,
    train,
)
from safetensors.torch import save_file
from torch.utils.data import default_collate

import support
from support import result
from tasks import toy


def plain_loop(model, optimizer, order, clip):
    """Whole batches, a mean loss and torch's own pieces. Returns each step's loss."""
    points, losses = toy.Points("train", 23), []
    batches = [order[e : e + 23][i : i + 10] for e in range(0, len(order), 23) for i in (0, 10, 20)]
    for done, indices in enumerate(batches[:14]):
        cosine = (1 + math.cos(math.pi * (done - 2) / 12)) / 2
        factor = (done + 1) / 2 if done < 2 else 0.01 + 0.99 * cosine
        optimizer.param_groups[0]["lr"] = 0.05 * factor
        batch = default_collate([points[index] for index in indices])
        errors = model(batch["inputs"], batch["index"]) - batch["targets"]
        loss = errors[batch["mask"]].square().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.fixture(scope="module")
def order(tmp_path_factory):
    folder = tmp_path_factory.mktemp("order")
    train(folder / "run", 1, trace=folder / "trace").ok()
    return traced(folder / "trace", "train")


def test_each_epoch_has_every_sample_once_in_an_order_of_its_own(order):
    epochs = [order[start : start + 23] for start in range(0, 92, 23)]
    assert all(sorted(epoch) == list(range(23)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4


@pytest.mark.parametrize(
    ("ranks", "optim", "clip", "more"),
    [
        slow(1, "adamw", "null", []),
        (2, "sgd", 0.1, ["train.micro_batch_size=2"]),
        (3, "adamw", 0.1, []),
        slow(3, "sgd", "null", ["train.micro_batch_size=3", "train.workers=2"]),
    ],
)
def test_it_equals_a_plain_loop(tmp_path, order, ranks, optim, clip, more):
    torch.manual_seed(1)
    model, start, run = toy.Net(branches=True), tmp_path / "start.safetensors", tmp_path / "run"
    save_file(model.state_dict(), start)
    options = f"optim={optim}", f"train.clip_grad={clip}", f"train.init_from={start}"
    process = train(run, ranks, "model.branches=true", *options, *more)
    make = {"adamw": torch.optim.AdamW, "sgd": lambda p: torch.optim.SGD(p, momentum=0.9)}[optim]
    losses = plain_loop(
        model, make(model.parameters()), order, math.inf if clip == "null" else clip
    )
    process.ok()
    assert column(run) == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(tensors(run), model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_augmented_runs_agree_on_one_two_and_three_ranks(unbroken):
    alone = unbroken(1, "task.augment=true")
    assert column(alone) != column(unbroken(1))
    for ranks in (2, 3):
        run = unbroken(ranks, "task.augment=true")
        assert_close(run, alone)
        absolute = column(run, "train/absolute")
        assert absolute == pytest.approx(column(alone, "train/absolute"), abs=1e-4)
        assert len(absolute) == 14


@pytest.mark.slow
def test_draws_differ_by_sample_epoch_and_seed_but_not_by_reader(tmp_path):
    def draws(name, ranks, *overrides):
        file = tmp_path / f"{name}.txt"
        train(tmp_path / name, ranks, "task.augment=true", *overrides, trace=file).ok()
        rows = [line.split() for line in file.read_text().splitlines()]
        return sorted(draw for row in rows if row[0] == "train" for draw in row[2:])

    alone = draws("alone", 1)
    assert len(set(alone)) == len(alone) == 3 * (4 * 23 + 20)
    assert draws("spread", 2, "train.workers=2") == alone
    assert not set(draws("reseeded", 1, "seed=1")) & set(alone)


@pytest.mark.parametrize(("drop_last", "steps"), [("false", 6), ("true", 4)])
def test_a_length_in_epochs(tmp_path, drop_last, steps):
    length = "train.max_steps=null", "train.epochs=2", f"train.drop_last={drop_last}"
    train(tmp_path, 1, *length, "train.log_every=4", "train.eval_every=3").ok()
    assert result(tmp_path)["step"] == steps
    assert column(tmp_path, "step") == sorted({3, 4, steps})


@pytest.mark.slow
def test_a_batch_smaller_than_the_ranks(tmp_path, unbroken):
    assert "only 2 have work" in train(tmp_path, 3, "train.batch_size=2").ok().stderr
    assert_close(tmp_path, unbroken(1, "train.batch_size=2"))


@pytest.mark.slow
def test_gradients_in_several_buckets(tmp_path):
    """A parameter over 25 MB ends a bucket, which is then sent while backward goes on."""
    big = "model._target_=toy.Wide", "model.branches=true", "train.max_steps=4", "optim=sgd"
    big += "train.micro_batch_size=2", "train.checkpoint_every=null"
    for ranks in (1, 3):
        train(tmp_path / str(ranks), ranks, *big).ok()
    assert_close(tmp_path / "1", tmp_path / "3", 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_near_fp32_and_resumes(tmp_path, unbroken, precision):
    options = f"train.precision={precision}", f"eval.precision={precision}", "train.clip_grad=1"
    run = unbroken(2, *options)
    assert column(run) != column(unbroken(2, "train.clip_grad=1"))
    assert column(run) == pytest.approx(column(unbroken(2, "train.clip_grad=1")), abs=0.02)
    assert {tensor.dtype for tensor in tensors(run).values()} == {torch.float32}
    kill_and_continue(tmp_path, 2, *options)
    assert_identical(tmp_path, run)


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["adamw", "sgd"])
def test_fp16_skips_a_step_that_overflows_on_one_rank_and_keeps_the_lower_scale(tmp_path, optim):
    def scale():
        state = tmp_path / "checkpoints" / f"step_{checkpoints(tmp_path)[-1]:08d}" / "state.json"
        return json.loads(state.read_text())["state"]["scaler"]["scale"]

    options = "train.precision=fp16", f"optim={optim}"
    train(tmp_path, 2, *options, "train.max_steps=4", fault="loss 1 1 nan_gradient").ok()
    assert scale() == pytest.approx(2**16 / 10 / 2)
    train(tmp_path, 2, *options, "train.max_steps=6").ok()
    assert scale() == pytest.approx(2**16 / 10 / 2)
    assert all(tensor.isfinite().all() for tensor in tensors(tmp_path).values())


@pytest.mark.slow
def test_a_compiled_model_learns_the_same_and_saves_plain_keys(tmp_path):
    common = "task=digits", "train.max_steps=25", "train.log_every=1", *support.local(2)
    for compiled in ("true", "false"):
        support.train(tmp_path / compiled, *common, f"train.compile={compiled}").ok(900)
    assert_close(tmp_path / "true", tmp_path / "false", 1e-3)
    assert column(tmp_path / "true") != column(tmp_path / "false")


def test_the_default_task_learns_the_digits(tmp_path):
    process = support.train(tmp_path).ok()
    assert result(tmp_path)["metrics"]["accuracy"] >= 0.97
    assert result(tmp_path)["metrics"]["samples"] == 360
    assert re.search(
        r"train step \d+/460  epoch \d+  loss \S+  \S+ step/s  ETA \d\d:\d\d  ", process.stdout
    )
    assert re.search(r"  \d+ samples/s  peak memory \d+ MB\n", process.stdout)
    assert "\r" not in process.output


def test_a_users_own_model_trains_and_is_found_again(tmp_path):
    run, scored = tmp_path / "run", tmp_path / "scored"
    support.train(run, "model=perceptron", "train.epochs=4").ok()
    toy.perceptron(32).load_state_dict(tensors(run))
    assert result(run)["metrics"]["accuracy"] > 0.8
    support.Process(
        support.ROOT / "evaluate.py", f"checkpoint={run}", f"hydra.run.dir={scored}"
    ).ok()
    assert result(scored)["metrics"] == result(run)["metrics"]


@pytest.mark.slow
def test_a_terminal_gets_one_bar(tmp_path):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 120, 0, 0))
    command = support.train_command(tmp_path, "task=toy", *support.local(2))
    shown = b""
    with subprocess.Popen([sys.executable, *command], stdout=terminal, stderr=terminal):
        os.close(terminal)
        with suppress(OSError):  # Reading fails once the last writer has gone.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    visible = [line.rpartition("\r")[2] for line in shown.decode().split("\r\n")]
    (bar,) = [line for line in visible if line.startswith("train")]
    assert re.search(r"100%.* 14/14 \[\d\d:\d\d<00:00, .*step.*, loss [\d.]+\]", bar)
    assert sum(line.startswith("eval step") for line in visible) == 3
    assert str(tmp_path) in visible[-2]


@pytest.mark.slow
def test_the_optional_hooks(tmp_path):
    run, scored, file = tmp_path / "run", tmp_path / "scored", tmp_path / "trace"
    hooked = "task._target_=toy.Hooked", "objective.metric=far/error"
    kill_and_continue(run, 2, *hooked, trace=file)
    assert traced(file, "download") == [0, 1, 0, 1]
    assert len(set(column(run, "eval/near/token"))) == 1
    metrics = result(run)["metrics"]
    assert (metrics["near/samples"], metrics["far/samples"], metrics["far/undefined"]) == (
        3,
        5,
        None,
    )
    for checkpoint in (run, run / "checkpoints" / "step_00000014"):
        evaluate(scored / checkpoint.name, 1, checkpoint).ok()
        assert result(scored / checkpoint.name)["metrics"] == metrics
    assert len(support.lines(scored / "run" / "eval" / "far" / "predictions.jsonl")) == 5
    train(tmp_path / "still", 1, *hooked, "optim.lr=0").ok()
    unmoved = {k for k, v in tensors(tmp_path / "still").items() if v.equal(tensors(run)[k])}
    assert unmoved == {"head.weight", "head.bias"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("task._target_=toy.BareLoss", ["the summed loss, its count"]),
        ("task._target_=toy.ShortPredictions", ["one dict for each of 2 samples"]),
        ("task._target_=toy.OwnLoader", ["DataLoader", "__getitem__"]),
        ("task._target_=toy.ListScore", ["a list for error"]),
        ("task.samples=0", ["0 samples"]),
        ("task.held_out=0", ["evaluation set is empty"]),
        ("objective.metric=eror", ["'eror'", "['error', 'samples']"]),
        ("train.freeze=[haed.*]", ["'haed.*' matches no parameter", "blocks.0.0.weight"]),
        ("train.freeze=[*]", ["no parameter left"]),
        ("train.groups=[{match:head.*,rate:1}]", ["sets rate", "'lr'"]),
        ("train.init_from=no/such/run", ["no/such/run does not exist"]),
    ],
)
def test_a_mistake_is_named(tmp_path, override, words):
    train(tmp_path, 1, override).fails(*words)


def test_an_error_in_a_loader_worker_keeps_its_traceback(tmp_path):
    process = train(tmp_path, 1, "train.workers=1", fault="read 12 0 raise").wait()
    assert process.code == 1
    assert "in __getitem__" in process.stderr and "a bug in the task" in process.stderr


def test_debug_fast_passes_through_everything_once(tmp_path):
    support.train(tmp_path, "debug=fast").ok()
    assert (result(tmp_path)["step"], checkpoints(tmp_path)) == (2, [2])
    assert result(tmp_path)["metrics"]["samples"] == 8


@pytest.mark.parametrize("task", ["toy.Toy", slow("toy.Iterated")])
def test_debug_overfit_learns_one_batch(tmp_path, task):
    run, file = tmp_path / "run", tmp_path / "trace"
    train(run, 1, "debug=overfit", f"task._target_={task}", "task.augment=true", trace=file).ok()
    assert len(set(traced(file, "train"))) == 10
    assert column(run)[-1] < column(run)[0] / 1000


def test_debug_anomaly_names_the_forward_line(tmp_path):
    process = train(tmp_path, 1, "debug=anomaly", fault="loss 3 0 nan_gradient").wait()
    assert process.code == 1
    assert "(total * 0).sqrt()" in process.stderr and "returned nan" in process.stderr


@pytest.mark.slow
def test_debug_profile_traces_five_steps_on_each_rank(tmp_path):
    train(tmp_path, 2, "debug=profile", *ROUGH).ok()
    for rank in (0, 1):
        events = json.loads((tmp_path / "profile" / f"rank{rank}.json").read_text())["traceEvents"]
        names = [event.get("name", "") for event in events]
        assert sum(name.startswith("ProfilerStep") for name in names) == 5
        assert "aten::batch_norm" in names
