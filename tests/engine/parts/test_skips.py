"""Bad samples and bad steps: named, and left out on request. The judge is a plain loop."""

import re
import shlex

import inprocess
import pytest
from data.shards import write_shards
from engine.steps import assert_equals
from engine.toys import column, tensors

import support
from muster.engine import InputError
from muster.engine.guards.finite import NotFinite
from muster.engine.reading.samples import SampleError
from support import lines, result, weights

EXACT = "train.exact=true", "train.exact_lanes=4"
STEPS = "train.max_bad_steps=2"


@pytest.fixture
def spoilt(monkeypatch):
    monkeypatch.syspath_prepend(support.TASKS)
    import spoilt

    return spoilt


def named(task):
    model = "recipes.Towers" if task == "Global" else "spoilt.Net"
    return f"task._target_=spoilt.{task}", f"model._target_={model}"


def run(folder, task, *overrides):
    config = inprocess.config_of(support.TASKS / "task" / "recipe.yaml", *named(task), *overrides)
    return inprocess.train(folder, config).path


def command(folder, ranks, task, *overrides, **env):
    overrides = "task=recipe", *named(task), *support.local(ranks), *overrides
    return support.train(folder, *overrides, env=env)


def run_with_a_stop(folder, monkeypatch, task, *overrides):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "5 SIGTERM")
        run(folder, task, *overrides)
    assert not (folder / "model.safetensors").exists()
    return run(folder, task, *overrides)


def skips(folder):
    return [(line["step"], line.get("sample")) for line in lines(folder / "skipped.jsonl")]


def remedy(text, first):
    """The overrides that a message proposes, from the key `first` on."""
    return shlex.split(re.search(rf"{first}=\S+( \S+=\S+)*", text).group().rstrip("."))


# Samples


@pytest.mark.parametrize("task", ["Spoilt", "Global"])
@pytest.mark.parametrize("way", ["seed=0", "train.micro_batch_size=3", EXACT[0], "train.workers=1"])
def test_a_batch_without_its_bad_samples_has_the_others_gradient(
    tmp_path, monkeypatch, spoilt, task, way
):
    monkeypatch.setenv("BROKEN", "3 7")
    run_with_a_stop(tmp_path, monkeypatch, task, "train.max_bad_samples=2", way)
    assert_equals(tmp_path, getattr(spoilt, task)().plain())
    expected = [(step, index) for index in (3, 7) for step in spoilt.steps_with(index)]
    assert sorted(skips(tmp_path)) == sorted(expected)
    assert lines(tmp_path / "skipped.jsonl")[0]["cause"] == "OSError: broken data stream"


def test_a_batch_of_only_bad_samples_changes_nothing(tmp_path, monkeypatch, spoilt):
    short_batch = dict(spoilt.indices_by_step())[3]
    monkeypatch.setenv("BROKEN", " ".join(map(str, short_batch)))
    run(tmp_path, "Spoilt", "train.max_bad_samples=3")
    assert_equals(tmp_path, spoilt.Spoilt().plain())
    assert column(tmp_path, "step") == list(range(1, 9))


def test_the_error_names_the_record_behind_a_subset_and_a_mixture(tmp_path, monkeypatch, spoilt):
    write_shards(tmp_path / "corpora", "jsonl", [10, 13])
    monkeypatch.setenv("CORPORA", str(tmp_path / "corpora"))
    monkeypatch.setenv("BROKEN", "12")
    with pytest.raises(SampleError, match=r"sample 10 of web \(.*0001.jsonl, line 3\).*broken"):
        run(tmp_path / "run", "Filed")
    run(tmp_path / "run", "Filed", "train.max_bad_samples=1")
    found = lines(tmp_path / "run" / "skipped.jsonl")
    assert len(found) >= 2  # Once an epoch, which is still one bad sample.
    assert {(line["sample"], line["source"]) for line in found} == {(10, "web")}
    assert "0001.jsonl" in found[0]["file"]


def test_a_stream_leaves_out_the_same_records_across_a_stop(tmp_path, monkeypatch, spoilt):
    monkeypatch.setenv("BROKEN", "14")
    with pytest.raises(SampleError, match="sample 2 of shard 1"):
        run(tmp_path / "strict", "Streamed")
    whole = run(tmp_path / "whole", "Streamed", "train.max_bad_samples=1")
    cut = run_with_a_stop(tmp_path / "cut", monkeypatch, "Streamed", "train.max_bad_samples=1")
    assert weights(cut) == weights(whole)
    assert skips(cut) == skips(whole) != []


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "limit"), [(2, 0), (2, 1), (1, 0)])
def test_the_remedy_for_a_bad_sample_works(tmp_path, monkeypatch, spoilt, ranks, limit):
    late = [dict(spoilt.indices_by_step())[step][-1] for step in (2, 3)][: limit + 1]
    monkeypatch.setenv("BROKEN", " ".join(map(str, late)))
    failed = command(tmp_path, ranks, "Spoilt", f"train.max_bad_samples={limit}").wait()
    assert failed.code == 1, failed.output
    assert f"sample {late[-1]}" in result(tmp_path)["cause"]
    assert "raise OSError" in failed.stderr
    support.train(None, *remedy(failed.stderr, "resume")).ok()
    assert_equals(tmp_path, spoilt.Spoilt().plain())


def test_an_exception_in_the_loss_names_the_step_and_its_samples(tmp_path, monkeypatch, spoilt):
    monkeypatch.setattr(spoilt.Spoilt, "loss", lambda self, model, batch: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        run(tmp_path, "Spoilt")
    samples = ", ".join(map(str, sorted(dict(spoilt.indices_by_step())[1])))
    assert caught.value.__notes__ == [f"That was in step 1, with the samples {samples}."]


# Steps


@pytest.mark.parametrize("value", ["nan", "0"])
@pytest.mark.parametrize("way", ["seed=0", "train.micro_batch_size=3", EXACT[0]])
def test_a_bad_step_changes_nothing(tmp_path, monkeypatch, spoilt, way, value):
    monkeypatch.setenv("POISON", f"3:{value}")
    run_with_a_stop(tmp_path, monkeypatch, "Spoilt", STEPS, way)
    assert_equals(tmp_path, spoilt.Spoilt().plain(spoilt.steps_with(3)))
    assert skips(tmp_path) == [(step, None) for step in spoilt.steps_with(3)]
    assert column(tmp_path, "step") == list(range(1, 9))


@pytest.mark.parametrize(
    ("task", "options"), [("Spoilt", {"normed": True}), ("Taught", {}), ("Global", {})]
)
def test_buffers_and_teachers_are_taken_back_too(tmp_path, monkeypatch, spoilt, task, options):
    index = dict(spoilt.indices_by_step())[2][0]
    monkeypatch.setenv("POISON", f"{index}:nan")
    overrides = [f"model.{key}={value}" for key, value in options.items()]
    run_with_a_stop(tmp_path, monkeypatch, task, STEPS, *overrides)
    assert_equals(tmp_path, getattr(spoilt, task)().plain(spoilt.steps_with(index), **options))


def test_the_average_stays_as_it_was_in_a_skipped_step(tmp_path, monkeypatch, spoilt):
    monkeypatch.setenv("POISON", f"{dict(spoilt.indices_by_step())[3][0]}:nan")
    before = run(tmp_path / "before", "Spoilt", "train.ema=0.5", "train.max_steps=2")
    after = run(tmp_path / "after", "Spoilt", "train.ema=0.5", "train.max_steps=3", STEPS)
    assert weights(before) == weights(after)


def test_a_spike_is_judged_by_a_median_that_outlasts_a_stop(tmp_path, monkeypatch, spoilt):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "5 SIGTERM")
        run(tmp_path, "Spoilt", "train.spike_factor=50", "guards.resume=false")
    index = dict(spoilt.indices_by_step())[6][0]
    monkeypatch.setenv("POISON", f"{index}:1e4")
    with pytest.raises(NotFinite, match=r"times its median at step 6.*train.max_bad_steps=10"):
        run(tmp_path, "Spoilt", "train.spike_factor=50")
    run(tmp_path, "Spoilt", "train.spike_factor=50", STEPS)
    spikes = [step for step in spoilt.steps_with(index) if step >= 6]
    assert skips(tmp_path) == [(step, None) for step in spikes]
    monkeypatch.delenv("POISON")
    assert_equals(tmp_path, spoilt.Spoilt().plain(spikes))


def test_an_overflow_under_fp16_is_no_bad_step(tmp_path, monkeypatch, spoilt):
    options = "task.double=false", "train.precision=fp16", "train.clip_grad=1"
    monkeypatch.setenv("POISON", "3:60")
    plain = run(tmp_path / "plain", "Spoilt", *options)
    watched = run(tmp_path / "watched", "Spoilt", *options, STEPS)
    assert len(set(column(plain, "train/loss_scale"))) > 1
    assert weights(watched) == weights(plain)
    assert not skips(watched)

    monkeypatch.setenv("POISON", "3:nan")
    bad = run(tmp_path / "bad", "Spoilt", *options, STEPS)
    assert skips(bad) == [(step, None) for step in spoilt.steps_with(3)]
    assert all(tensor.isfinite().all() for tensor in tensors(bad).values())


@pytest.mark.parametrize(("value", "what"), [("nan", "loss"), ("0", "gradient")])
@pytest.mark.parametrize("way", ["seed=0", "train.log_every=100", "model.normed=true", STEPS])
def test_the_error_names_the_step_and_the_sample(tmp_path, monkeypatch, spoilt, way, value, what):
    batches = dict(spoilt.indices_by_step())
    steps = (1, 2, 3) if way == STEPS else (2,)
    monkeypatch.setenv("POISON", " ".join(f"{batches[step][1]}:{value}" for step in steps))
    words = rf"The {what} is not finite.* at step {steps[-1]}\. That comes from sample "
    with pytest.raises(NotFinite, match=rf"{words}{batches[steps[-1]][1]}\."):
        run(tmp_path, "Spoilt", way, "train.checkpoint_every=null")


def test_phases_are_refused(tmp_path):
    from engine import steps

    with pytest.raises(InputError, match="several phases cannot be skipped"):
        steps.run(tmp_path, "Adversarial", STEPS)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_remedies_for_a_bad_step_work(tmp_path, monkeypatch, spoilt, strategy):
    index = dict(spoilt.indices_by_step())[3][-1]
    monkeypatch.setenv("POISON", f"{index}:nan")
    folder = tmp_path / "run"
    failed = command(folder, 2, "Spoilt", f"train.strategy={strategy}")
    failed.fails(f"at step 3. That comes from sample {index}.")
    assert f"sample {index}" in result(folder)["cause"]
    support.train(None, *remedy(failed.stderr, "resume")).ok()
    assert_equals(folder, spoilt.Spoilt().plain(spoilt.steps_with(index)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "way"),
    [
        ("Global", EXACT),
        ("Spoilt", ["train.strategy=fsdp"]),
        ("Spoilt", ["train.workers=1"]),
    ],
)
def test_both_kinds_on_several_ranks_across_a_kill(tmp_path, monkeypatch, spoilt, task, way):
    monkeypatch.setenv("BROKEN", "7 11")
    monkeypatch.setenv("POISON", "3:nan")
    options = *way, "train.max_bad_samples=2", STEPS
    folder = tmp_path / "run"
    assert command(folder, 3, task, *options, STOP_AT="8 SIGKILL").wait().code not in (0, 2, 75)
    command(folder, 2, task, *options).ok()
    assert_equals(folder, getattr(spoilt, task)().plain(spoilt.steps_with(3)))
    alone = run(tmp_path / "alone", task, *options)
    assert lines(folder / "skipped.jsonl") == lines(alone / "skipped.jsonl")
    if way is EXACT:
        assert weights(folder) == weights(alone)
