"""Nothing is lost: to a kill, a signal, a damaged file, a full disk or a loss that blows up."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from engine.toys import (
    INTERRUPTED,
    ROUGH,
    assert_close,
    assert_identical,
    checkpoints,
    column,
    environment,
    evaluate,
    kill_and_continue,
    slow,
    traced,
    train,
)

import support
from support import result, wait_until


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    assert train(folder, 1, *ROUGH, fault="loss 7 0 SIGTERM").wait().code == INTERRUPTED
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A run on one rank that stopped after step 7, inside its third epoch."""
    return shutil.copytree(stopped_once, tmp_path / "run", symlinks=True)


def test_a_killed_run_continues_to_the_same_bits(tmp_path, unbroken):
    kill_and_continue(tmp_path, 2, *ROUGH, "train.workers=2")
    assert_identical(tmp_path, unbroken(2, *ROUGH))


@pytest.mark.slow
def test_a_weight_that_is_not_contiguous_continues_too(tmp_path, unbroken):
    kill_and_continue(tmp_path, 1, "model.transposed=true")
    assert_identical(tmp_path, unbroken(1, "model.transposed=true"))


@pytest.mark.slow
def test_it_continues_on_another_number_of_ranks(tmp_path, unbroken):
    kill_and_continue(tmp_path, 3, "task.augment=true", then=2)
    assert_close(tmp_path, unbroken(1, "task.augment=true"))


@pytest.mark.slow
def test_skipped_samples_are_not_read(stopped, tmp_path, unbroken):
    assert result(stopped)["step"] == 7
    train(stopped, 1, *ROUGH, trace=tmp_path / "trace").ok()
    assert len(traced(tmp_path / "trace", "train")) == 10 + 3 + 23 + 20
    assert_identical(stopped, unbroken(1, *ROUGH))


@pytest.mark.slow
def test_resume_into_another_folder_then_prefers_its_own_checkpoints(stopped, tmp_path, unbroken):
    def resume(**variables):
        return support.train(tmp_path / "copy", f"resume={stopped}", env=environment(variables))

    assert resume(fault="loss 4 0 SIGTERM").wait().code == INTERRUPTED
    assert "Continuing from step 11" in resume().ok().stdout
    assert_identical(tmp_path / "copy", unbroken(1, *ROUGH))
    assert (result(stopped)["status"], checkpoints(stopped)[-1]) == ("interrupted", 7)


@pytest.mark.slow
def test_a_longer_run_stretches_the_schedule(tmp_path, unbroken):
    run = shutil.copytree(unbroken(1), tmp_path / "run", symlinks=True)
    longer = train(run, 1, "train.max_steps=20", fault="loss 2 0 SIGTERM").wait()
    assert "stretched from 14 to 20" in longer.stdout
    evaluate(tmp_path / "scored", 1, run).fails("no final weights", "step_00000016")
    train(run, 1, "train.max_steps=20").ok()
    assert column(run, "step") == list(range(1, 21))
    assert column(run)[:14] == column(unbroken(1))
    assert column(run, "train/lr")[14] > column(run, "train/lr")[13]


def test_another_training_set_is_refused(stopped):
    train(stopped, 1, *ROUGH, samples=24).fails("length was 23 and is now 24")


@pytest.mark.slow
def test_the_last_few_and_the_best_are_kept(tmp_path, unbroken):
    run = tmp_path / "run"
    kill_and_continue(run, 1, "objective.mode=max", "train.keep_checkpoints=2")
    errors = column(run, "eval/error")
    assert errors[0] == max(errors)
    assert checkpoints(run) == [5, 12, 14]
    evaluate(tmp_path / "best", 1, run / "checkpoints" / "best").ok()
    assert result(tmp_path / "best")["metrics"]["error"] == errors[0]
    files = {path.name for path in (run / "checkpoints" / "best").iterdir()}
    assert files - {"next_step.json"} == {"manifest.json", "state.json", "rank0.safetensors"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "fault"),
    [
        (2, "loss 4 1 SIGUSR1"),
        (2, "loss 4 0 all:SIGTERM all:SIGTERM"),
        (2, "predict 1 1 all:SIGINT"),
        (1, "loss 4 0 all:SIGINT"),
        (1, "predict 2 0 all:SIGUSR1"),
        (1, "loss 14 0 SIGTERM"),
        (3, "loss 4 2 SIGINT"),
        (3, "loss 4 0 all:SIGUSR1"),
        (2, "score 1 0 SIGTERM"),
    ],
)
def test_a_signal_saves_and_stops_even_with_workers(tmp_path, unbroken, ranks, fault):
    workers = "train.workers=2", "eval.workers=1"
    process = train(tmp_path, ranks, *ROUGH, *workers, fault=fault).wait()
    assert process.code == INTERRUPTED, process.output
    assert "Traceback" not in process.output
    wait_until(lambda: not process.family())
    assert result(tmp_path)["status"] == "interrupted"
    assert result(tmp_path)["step"] == checkpoints(tmp_path)[-1] >= 4
    train(tmp_path, ranks, *ROUGH).ok()
    assert_identical(tmp_path, unbroken(ranks, *ROUGH))


@pytest.mark.slow
def test_with_no_launcher_every_rank_stops_at_one_step(tmp_path, unbroken):
    command = support.train_command(tmp_path, "task=toy", *ROUGH)
    ranks = support.ranks(2, *command, env=environment({"fault": "loss 4 1 SIGTERM"}))
    assert [rank.wait().code for rank in ranks] == [INTERRUPTED] * 2
    train(tmp_path, 2, *ROUGH).ok()
    assert_identical(tmp_path, unbroken(2, *ROUGH))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_ctrl_c_ends_at_once(tmp_path, ranks):
    process = train(tmp_path, ranks, "train.workers=1", fault="loss 3 0 hang")
    wait_until(lambda: "hanging" in process.stdout)

    def ended_by_ctrl_c():  # Two that come close together may arrive as one.
        if process.code is None:
            os.killpg(process.pid, signal.SIGINT)
        return process.code is not None

    wait_until(ended_by_ctrl_c)
    assert process.code == 130
    wait_until(lambda: not process.family())


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


DAMAGES = {
    "flipped": lambda path: flip_a_bit(path / "rank0.safetensors"),
    "cut off": lambda path: os.truncate(path / "state.json", 100),
    "no tensors": lambda path: (path / "rank0.safetensors").unlink(),
    "no manifest": lambda path: (path / "manifest.json").unlink(),
    "empty manifest": lambda path: os.truncate(path / "manifest.json", 0),
}


@pytest.mark.parametrize("damage", ["flipped", *map(slow, list(DAMAGES)[1:])])
def test_a_damaged_checkpoint_falls_back_loudly(stopped, unbroken, damage):
    DAMAGES[damage](stopped / "checkpoints" / "step_00000007")
    half_written = stopped / "checkpoints" / ".step_00000008"
    half_written.mkdir()
    with (stopped / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "train/lo')
    process = train(stopped, 1, *ROUGH).ok()
    assert "step_00000007 is damaged" in process.stderr
    assert "Falling back to step_00000006" in process.stderr
    assert not half_written.exists()
    assert_identical(stopped, unbroken(1, *ROUGH))


def test_with_every_checkpoint_damaged_nothing_is_overwritten(stopped):
    before = checkpoints(stopped), column(stopped)
    for file in stopped.glob("checkpoints/step_*/rank0.safetensors"):
        flip_a_bit(file)
    train(stopped, 1, *ROUGH).fails("Every checkpoint", "damaged")
    assert (checkpoints(stopped), column(stopped)) == before


@pytest.mark.slow
def test_a_newer_format_is_refused(stopped):
    manifest = stopped / "checkpoints" / "step_00000007" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    train(stopped, 1, *ROUGH).fails("format 2")


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs of 4 MB in a mount namespace of its own, and a function that enlarges it."""
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f"mount -t tmpfs -o size=4m tmpfs {disk} && echo mounted && read ended"
    support.need(sys.platform == "linux" and os.geteuid() == 0, "needs root, to mount a tmpfs")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script], **pipes) as holder:
        support.need(holder.stdout.readline(), "may not mount a tmpfs")
        enlarge = ["nsenter", "-t", str(holder.pid), "-m", "mount", "-o", "remount,size=64m", disk]
        yield f"/proc/{holder.pid}/root{disk}", lambda: subprocess.run(enlarge, check=True)


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_a_full_disk_is_named_and_the_earlier_checkpoint_stands(small_disk, unbroken, ranks):
    (disk, enlarge), heavy = small_disk, "model.ballast=130000"  # 1.6 MB a checkpoint
    run = f"{disk}/run"
    # The third save fills the disk in the background, so another file may be the first to notice.
    train(run, ranks, heavy).fails(f"Cannot write {run}/", "No space left on device")
    assert sorted(os.listdir(f"{run}/checkpoints")) == ["step_00000002", "step_00000004"]
    assert result(run)["status"] == "failed"
    enlarge()
    assert "Continuing from step 4" in train(run, ranks, heavy).ok().stdout
    assert_identical(run, unbroken(ranks, heavy))


@pytest.mark.slow
def test_an_evaluation_continues_after_a_full_disk(small_disk, unbroken, tmp_path):
    (disk, enlarge), trace = small_disk, tmp_path / "trace"
    Path(disk, "other").write_bytes(bytes((4 << 20) - (100 << 10)))
    command = f"{disk}/scored", 1, unbroken(1), "task.held_out=4000", "eval.batch_size=100"
    evaluate(*command).fails("Cannot write", "predictions.partial", "No space left on device")
    enlarge()
    evaluate(*command, trace=trace).ok()
    assert 0 < len(traced(trace, "predicted")) < 3500
    predictions = support.lines(f"{disk}/scored/predictions.jsonl")
    assert [one["index"] for one in predictions] == list(range(4000))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("loss 5 1 nan", "not finite (nan) at step 7"),
        ("loss 6 1 nan_gradient", "not finite after step 8"),
    ],
)
def test_what_is_not_finite_never_replaces_a_checkpoint(tmp_path, unbroken, fault, message):
    """Rank 1 makes no pass in the short steps 3 and 6."""
    rarely = "train.log_every=100", "train.eval_every=null", "train.keep_checkpoints=1"
    train(tmp_path, 2, *ROUGH, *rarely, fault=fault).fails(message)
    assert (result(tmp_path)["status"], checkpoints(tmp_path)) == ("failed", [6])
    train(tmp_path, 2, *ROUGH, *rarely).ok()
    assert support.weights(tmp_path) == support.weights(unbroken(2, *ROUGH))


@pytest.mark.slow
def test_a_crash_in_the_last_evaluation_loses_no_step(tmp_path, unbroken):
    assert train(tmp_path, 1, fault="score 3 0 raise").wait().code == 1
    assert "Continuing from step 14" in train(tmp_path, 1).ok().stdout
    assert_identical(tmp_path, unbroken(1))
