"""A task's sampler, its epochs and its test set, against a plain loop with a DataLoader."""

import json
from pathlib import Path

import inprocess
import pytest
from differential.ordered import SOUND, plain_loop
from engine.toys import assert_identical, checkpoints, column, slow

import support
from muster.engine import InputError
from support import lines, local, result

HERE = Path(__file__).parent
ENDLESS = "train.max_steps=14", "schedule.warmup_epochs=null"
WAYS = {
    "plain": (),
    "micro-batches and workers": ("train.micro_batch_size=3", "train.workers=2"),
    "exact": ("train.exact=true",),
}


def keys_of(order):
    return f"task.order={order}", *(ENDLESS if order == "endless" else ())


def train(folder, *overrides):
    return inprocess.train(folder, inprocess.config_of(HERE / "task" / "ordered.yaml", *overrides))


def command(folder, *overrides, name="train", **env):
    where = "hydra.sweep.dir" if "-m" in overrides else "hydra.run.dir"
    words = "--config-dir", HERE, *overrides, "task=ordered", f"{where}={folder}"
    return support.Process("muster", name, *words, env={"PYTHONPATH": HERE.parent} | env)


def assert_right(folder, order):
    steps, errors, (best, test_error) = plain_loop(order, *((1, 14) if order == "endless" else ()))
    epochs, losses = map(list, zip(*steps, strict=True))
    assert column(folder) == pytest.approx(losses, abs=1e-9)
    assert column(folder, "epoch") == column(folder, "train/epoch_in_hook") == epochs
    evaluated = [line for line in lines(folder / "metrics.jsonl") if "eval/error" in line]
    assert {line["step"]: line["eval/error"] for line in evaluated} == pytest.approx(errors)
    assert result(folder)["test_step"] == best
    assert result(folder)["test_metrics"] == {"error": pytest.approx(test_error, abs=1e-9)}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("order", SOUND)
def test_on_one_rank_stopped_and_continued(tmp_path, monkeypatch, order, way):
    monkeypatch.setenv("STOP", "4")
    train(tmp_path, *keys_of(order), *WAYS[way])
    assert checkpoints(tmp_path)[-1] == 4
    monkeypatch.delenv("STOP")
    train(tmp_path, *keys_of(order), *WAYS[way])
    assert_right(tmp_path, order)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("order", ["weighted", "buckets"])
def test_on_two_ranks_and_continued_on_three(tmp_path, order, strategy):
    keys = f"task.order={order}", f"train.strategy={strategy}", "train.workers=1"
    stopped = command(tmp_path, *keys, *local(2), STOP=4)
    assert stopped.wait().code == 75, stopped.output
    command(tmp_path, *keys, *local(3)).ok()
    assert_right(tmp_path, order)


@pytest.mark.parametrize(
    ("task", "order"),
    [("Contrasting", "buckets"), slow("Ordered", "weighted"), slow("Ordered", "endless")],
)
def test_exact_mode_keeps_its_bits_on_other_ranks_and_workers(tmp_path, task, order):
    keys = *keys_of(order), f"task._target_=differential.ordered.{task}", "task.noise=0.1"
    keys += ("train.exact=true",)
    train(tmp_path / "whole", *keys)
    assert command(tmp_path / "cut", *keys, *local(2), "train.workers=2", STOP=5).wait().code == 75
    train(tmp_path / "cut", *keys)
    assert_identical(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("stop", [2, 3, 5])
def test_it_continues_from_around_the_end_of_an_epoch(tmp_path, monkeypatch, stop):
    monkeypatch.setenv("STOP", str(stop))
    train(tmp_path, "task.order=subset")
    monkeypatch.delenv("STOP")
    train(tmp_path, "task.order=subset")
    assert_right(tmp_path, "subset")


def test_more_epochs_extend_a_finished_run_and_test_it_again(tmp_path):
    constant = "task.order=curriculum", "schedule.shape=constant", "objective.metric=null"
    train(tmp_path / "whole", *constant)
    train(tmp_path / "extended", *constant, "train.epochs=2")
    assert result(tmp_path / "extended")["test_step"] < result(tmp_path / "whole")["test_step"]
    train(tmp_path / "extended", *constant)
    assert_identical(tmp_path / "whole", tmp_path / "extended")
    assert result(tmp_path / "extended")["test_step"] == result(tmp_path / "whole")["step"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("order", "words"),
    [
        ("distributed", "uses a DistributedSampler"),
        ("wrapped", "uses a DistributedSampler"),
        ("too_large", "the index 23, which is out of range"),
        ("negative", "the index -1, which is out of range"),
        ("floats", "0.5 for an index"),
        ("pairs", r"the tuple \(0, 224\)"),
        ("mixed", "2 among batches"),
        ("empty_batch", "an empty batch"),
        ("empty_later", "Epoch 1 of the task's sampler.. is empty"),
        ("nothing", "gives a NoneType"),
        ("unseeded", "another order when it is called again"),
        ("kept_generator", "another order when it is called again"),
    ],
)
def test_an_unsound_sampler_is_named(tmp_path, order, words, workers):
    # With workers the epochs are not counted, so that the fault shows while reading ahead.
    more = (*ENDLESS, "train.workers=1") if workers else ()
    with pytest.raises(InputError, match=words):
        train(tmp_path, f"task.order={order}", *more)


def test_a_sampler_with_no_end_needs_max_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("muster.engine.reading.planner.MOST_SECONDS", 0)
    with pytest.raises(InputError, match=r"no end.*Set train\.max_steps"):
        train(tmp_path, "task.order=endless")


def test_an_order_that_differs_between_ranks_is_named(tmp_path):
    command(tmp_path, "task.order=by_rank", *local(2)).fails("another order on rank 1 than on")


def test_another_order_is_refused_in_a_resume_and_taken_in_a_fork(tmp_path, monkeypatch):
    run = tmp_path / "run"
    monkeypatch.setenv("STOP", "1")
    train(run, "task.order=by_environment")
    monkeypatch.delenv("STOP")
    monkeypatch.setenv("LAST", "0")
    before = (run / "result.json").read_text()
    with pytest.raises(InputError, match=r"another order than before the run stopped.*fork=RUN"):
        train(run, "task.order=by_environment")
    with pytest.raises(InputError, match=r"had a sampler.. when the run stopped, and has none"):
        train(run, "task._target_=differential.ordered.Unordered")
    assert (run / "result.json").read_text() == before
    train(tmp_path / "fork", "task.order=by_environment", f"fork={run}")
    assert column(tmp_path / "fork", "epoch") == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.slow
def test_check_passes_a_sound_sampler_and_fails_an_unseeded_one():
    def check(order, task="Ordered"):
        words = "--config-dir", HERE, "task=ordered", f"task.order={order}"
        words += (f"task._target_=differential.ordered.{task}",)
        return support.Process("muster", "check", *words, env={"PYTHONPATH": HERE.parent}).wait()

    for case in ("buckets",), ("curriculum",), ("odd_and_even", "OneKindABatch"):
        sound = check(*case)
        assert sound.code == 0, sound.output
    unsound = check("unseeded")
    assert unsound.code == 1
    assert "sampler() gives another order" in unsound.output


@pytest.mark.slow
def test_a_sweep_shows_the_test_scores_and_is_ordered_without_them(tmp_path):
    sweep = command(tmp_path / "sweep", "-m", "optim.lr=0.05,0.001", "seed=0,1").ok()
    assert "test/error" in sweep.stdout
    folders = [tmp_path / "sweep" / str(job) for job in range(4)]

    def table():
        rows = support.muster("status", tmp_path / "sweep", "--csv").ok().stdout.splitlines()
        header, *values = (json.loads(f"[{row}]") for row in rows)
        return [dict(zip(header, row, strict=True)) for row in values]

    winner = table()[0]
    jobs = [folders[int(job)] for job in winner["jobs"].split(",")]
    scores = [result(job)["test_metrics"]["error"] for job in jobs]
    assert winner["test/error mean"] == pytest.approx(sum(scores) / 2)
    for job in jobs:
        (job / "result.json").write_text(json.dumps(result(job) | {"test_metrics": {"error": 1e9}}))
    assert table()[0]["jobs"] == winner["jobs"]

    best = folders[0] / "checkpoints" / "best"
    command(tmp_path / "again", f"checkpoint={best}", "eval.split=test", name="evaluate").ok()
    assert lines(tmp_path / "again" / "predictions.jsonl") == lines(
        folders[0] / "test" / "predictions.jsonl"
    )


@pytest.mark.parametrize("strategy", ["ddp", slow("fsdp")])
def test_what_trained_is_freed_before_the_test_builds_its_model(tmp_path, strategy):
    keys = "task._target_=differential.ordered.Watching", f"train.strategy={strategy}"
    command(tmp_path, *keys, *local(2)).ok()
    assert result(tmp_path)["metrics"]["optimizers"] == 1
    assert result(tmp_path)["test_metrics"] == {"error": 0, "optimizers": 0, "layers": 1}
