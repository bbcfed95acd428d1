"""Guards stop what would end with a wrong result, and let what is right go on."""

import json
import shutil

import pytest
import torch
from engine.steps import command, kill_and_continue, run, run_with_a_stop
from engine.toys import checkpoints, column, tensors
from hypothesis import given
from hypothesis import strategies as st
from released.cases import HERE as RELEASED
from released.cases import RUNS
from safetensors.torch import load_file, save_file
from tasks.recipes import Regression

import muster
from engine import toys
from muster.engine import InputError
from muster.engine.guards import fingerprints as hashing
from muster.engine.guards.fingerprints import fingerprints
from support import result

# On two ranks: the task, and the words of its error or of its warning.
STOPPED = {
    "ChangesRateInScore": ["head.weight on rank 1 differs", "score()"],
    "UpdatesFromItsBatch": ["trunk.0.bias on rank 1 differs", "after_step"],
    "KeepsCentre": ["updates the buffer centre from its own samples"],
    "TermsByRank": ["['a'] on rank 0, and ['b'] on rank 1"],
    "LabelsByRank": ["training set, sample ", "(its item 1)", "a set"],
    "CollatesByRank": ["in a batch with", "collated item 1"],
    "EvaluatesByRank": ["evaluation set, sample 0 is not the same on rank 0 and rank 1"],
    "SplitsByRank": ["record 0 of shard 0", "do not split them by rank"],
    "ShufflesByClock": ["other records each time"],
}
COMPLETED = {
    "RoundsDifferently": None,
    "TeacherInLoss": None,
    "PathsByRank": None,
    "OwnGenerator": "is not the same when it is read again (its item 0)",
    "AugmentsItsStream": "is not the same when it is read again (its item 0)",
}


def sweep(folder, ranks, tasks, *overrides):
    targets = ",".join(f"faulty.{task}" for task in tasks)
    command(folder, ranks, "Regression", "-m", f"task._target_={targets}", *overrides).wait()
    return {task: folder / str(number) for number, task in enumerate(tasks)}


def log_of(folder):
    return (folder / "logs" / "rank0.log").read_text()


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("two"), 2, [*STOPPED, *COMPLETED])


@pytest.mark.slow
@pytest.mark.xdist_group("guards")
@pytest.mark.parametrize("task", STOPPED)
def test_it_stops_with_the_cause(on_two_ranks, task):
    cause = result(on_two_ranks[task])["cause"]
    assert all(words in cause for words in STOPPED[task]) and " raised " not in cause, cause


@pytest.mark.slow
@pytest.mark.xdist_group("guards")
@pytest.mark.parametrize("task", COMPLETED)
def test_it_goes_on(on_two_ranks, task):
    folder = on_two_ranks[task]
    assert result(folder)["status"] == "completed", result(folder)
    assert log_of(folder).count("WARNING") == bool(COMPLETED[task])
    assert (COMPLETED[task] or "") in log_of(folder)


@pytest.mark.slow
@pytest.mark.xdist_group("guards")
def test_on_one_rank(tmp_path, on_two_ranks):
    tasks = "TeacherInLoss", "ShufflesByClock", "OwnGenerator"
    folders = sweep(tmp_path, 1, tasks, "train.checkpoint_every=1")
    torch.testing.assert_close(tensors(folders[tasks[0]]), tensors(on_two_ranks[tasks[0]]))
    assert "will not resume exactly" in log_of(folders["ShufflesByClock"])
    assert "when it is read again" in log_of(folders["OwnGenerator"])
    assert {result(folder)["status"] for folder in folders.values()} == {"completed"}


@pytest.mark.slow
def test_each_has_a_key_that_turns_it_off(tmp_path):
    tasks = "UpdatesFromItsBatch", "LabelsByRank", "TeacherInLoss"
    off = "guards.weights=false", "guards.data=false", "guards.passes=false"
    folders = sweep(tmp_path, 2, tasks, *off, "train.micro_batch_size=2")
    assert {result(folder)["status"] for folder in folders.values()} == {"completed"}


@pytest.mark.slow
def test_loader_workers_count_as_readers_of_a_stream(tmp_path):
    process = command(
        tmp_path, 1, "Regression", "task._target_=faulty.ShufflesByClock", "train.workers=2"
    )
    process.fails("other records each time")


def test_a_buffer_that_is_not_finite_is_never_saved(tmp_path):
    task = "task._target_=faulty.HugeSample", "task.double=false"
    command(tmp_path, 1, "Regression", *task).fails("0.running_var is not finite")
    assert checkpoints(tmp_path) == [2]


@pytest.mark.slow
def test_fp16_logs_its_scale_and_does_not_skip_for_ever(tmp_path):
    task = "task._target_=faulty.NoGradient", "task.double=false", "train.precision=fp16"
    process = command(tmp_path, 1, "Regression", *task, "train.max_steps=50", STOP_AT="9 SIGTERM")
    assert process.wait().code == toys.INTERRUPTED
    command(tmp_path, 1, "Regression", *task, "train.max_steps=50").fails(
        "skipped 30 steps in a row"
    )
    assert result(tmp_path)["step"] == 30
    assert column(tmp_path, "train/loss_scale")[:2] == pytest.approx([3276.8, 1638.4])


def test_frozen_weights_that_were_replaced_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("STOP_AT", "3 SIGTERM")
    file = run(tmp_path, Regression) / "frozen.safetensors"
    stored = {name: value.clone() for name, value in load_file(file).items()}
    save_file(stored | {"trunk.2.bias": stored["trunk.2.bias"].flip(0)}, file)
    with pytest.raises(InputError, match=r"trunk\.2\.bias in .* is not what the run stored"):
        run(tmp_path, Regression)
    file.unlink()
    with pytest.raises(InputError, match=r"leaves out the frozen trunk\.0\.weight"):
        run(tmp_path, Regression)


def test_a_teacher_that_a_released_checkpoint_lacks_is_named(tmp_path):
    folder = shutil.copytree(RELEASED / "frozen_ema", tmp_path / "run", symlinks=True)
    process = toys.train(folder, 1, *RUNS["frozen_ema"][1], teacher=1).ok()
    assert process.stderr.count("blocks.0.0.bias changes in training") == 1


def test_a_large_state_of_the_task_is_stored(tmp_path, monkeypatch):
    class Queued(Regression):
        queue = None

        def after_step(self, model, step):
            self.queue = torch.zeros(65536, 128) if self.queue is None else self.queue + 1

        def state_dict(self):
            return {"queue": self.queue}

        def load_state_dict(self, state):
            Queued.loaded = self.queue = state["queue"]

    run_with_a_stop(tmp_path, monkeypatch, Queued, "train.checkpoint_every=null")
    model = muster.load(tmp_path)
    assert Queued.loaded.equal(torch.full((65536, 128), 7.0))
    assert tensors(tmp_path).keys() == model.state_dict().keys()
    (tmp_path / "model.state.safetensors").unlink()
    with pytest.raises(InputError, match=r"needs model\.state\.safetensors beside it"):
        muster.load(tmp_path)


def best_of(folder):
    return json.loads((folder / "checkpoints" / "best" / "manifest.json").read_text())["step"]


class Rising(Regression):
    def before_step(self, model, step):
        super().before_step(model, step)
        self.number = step.number

    def score(self, predictions, data):
        return {"number": self.number}


def test_a_corrected_objective_picks_the_best_that_still_exists(tmp_path, monkeypatch):
    options = "objective.metric=number", "train.eval_every=1", "train.keep_checkpoints=2"
    run(tmp_path, Rising, *options, "train.max_steps=6")
    assert (best_of(tmp_path), checkpoints(tmp_path)) == (6, [5, 6])
    run(tmp_path, Rising, *options, "objective.mode=min")
    assert (best_of(tmp_path), checkpoints(tmp_path)) == (5, [5, 6, 8])


def test_a_copy_without_links_continues(tmp_path):
    run(tmp_path / "run", Rising, "objective.metric=number", "train.max_steps=3")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=False)
    assert best_of(run(copy, Rising, "objective.metric=number")) == 8


def test_only_a_full_disk_is_said_to_be_full(tmp_path):
    (tmp_path / "model.safetensors").mkdir()
    with pytest.raises(InputError, match=r"Is a directory.* Fix the folder"):
        run(tmp_path, Regression, "train.max_steps=1")


@given(
    size=st.integers(2, 40),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.int8]),
    places=st.randoms(),
)
def test_a_fingerprint_sees_what_a_sum_or_a_norm_would_miss(size, dtype, places):
    tensor = torch.arange(1, size + 1).to(dtype)
    first, second = places.sample(range(size), 2)
    swapped = tensor.clone()
    swapped[[first, second]] = tensor[[second, first]]
    offset = torch.cat([tensor[:1], tensor])[1:]
    found = fingerprints(dict(enumerate([tensor, swapped, -tensor, tensor[None], offset])))
    assert len(set(found.values())) == 4 and found[0] == found[4]


def test_fingerprints_never_change_and_span_chunks():
    assert hashing.lasting_fingerprints({0: torch.arange(5.0)}) == {0: "f42c6c9d4c38381b"}
    halves = torch.arange(2.0 * hashing.CHUNK)
    for kind in (fingerprints, hashing.lasting_fingerprints):
        assert len(set(kind({0: halves, 1: halves.roll(hashing.CHUNK)}).values())) == 2


@pytest.mark.slow
@pytest.mark.xdist_group("guards")
def test_a_teacher_that_loss_updates_continues_exactly_after_a_kill(tmp_path, on_two_ranks):
    kill_and_continue(tmp_path, 2, 2, "Regression", "task._target_=faulty.TeacherInLoss")
    toys.assert_identical(tmp_path, on_two_ranks["TeacherInLoss"])


def test_a_sample_of_the_next_epoch_is_not_taken_for_a_second_reading(tmp_path):
    process = toys.train(tmp_path, 2, "task.samples=3", "task.augment=true", "train.max_steps=1")
    assert "Warning" not in process.ok().stderr
