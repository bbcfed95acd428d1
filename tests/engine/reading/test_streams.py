"""Tar shards and plain iterables."""

import shutil
from collections import Counter

import pytest
from engine.toys import (
    ROUGH,
    assert_identical,
    column,
    evaluate,
    kill_and_continue,
    traced,
    train,
)
from tasks.toy import write_tars

from support import lines, result

TARS, ITERATED = "task._target_=toy.Tars", "task._target_=toy.Iterated"


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "tars"
    write_tars(folder, [12, 0, 1, 7, 3])
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("options", ["train.workers=2", "train.strategy=fsdp"])
def test_uneven_shards_continue_where_they_were(tmp_path, tars, options):
    common = TARS, *ROUGH, options
    train(tmp_path / "whole", 2, *common, "train.workers=0", tars=tars).ok()
    kill_and_continue(tmp_path / "run", 2, *common, tars=tars)
    assert_identical(tmp_path / "run", tmp_path / "whole")
    evaluate(tmp_path / "scored", 3, tmp_path / "run", tars=tars).ok()
    predictions = lines(tmp_path / "scored" / "predictions.jsonl")
    assert [one["index"] for one in predictions] == list(range(23))
    assert result(tmp_path / "scored")["metrics"] == result(tmp_path / "run")["metrics"]


@pytest.mark.slow
def test_a_pass_has_each_record_once_and_a_resume_decodes_one_batch_again(tmp_path, tars):
    run, trace = tmp_path / "run", tmp_path / "trace"
    train(run, 1, TARS, tars=tars, trace=trace, fault="loss 3 0 SIGTERM").wait()
    train(run, 1, TARS, tars=tars, trace=trace).ok()
    order = traced(trace, "train")
    assert order[30:40] == order[40:50]  # The stopped run has noted the loss of its next step.
    del order[30:40]
    passes = [tuple(order[start : start + 23]) for start in range(0, 138, 23)]
    assert len(order) == 140
    assert all(sorted(one) == list(range(23)) for one in passes)
    assert len(set(passes)) > 1


@pytest.mark.slow
def test_on_another_number_of_ranks_a_new_pass_starts(tmp_path, tars):
    process = kill_and_continue(tmp_path, 2, TARS, then=3, tars=tars)
    assert "starts a new pass" in process.stderr
    assert column(tmp_path, "step") == list(range(1, 15))


@pytest.mark.slow
def test_an_iterable_dataset_loses_nothing_to_ranks_or_workers(tmp_path):
    options, trace = (ITERATED, "task.samples=20"), tmp_path / "trace"
    train(tmp_path / "whole", 2, *options, trace=trace).ok()
    assert set(Counter(traced(trace, "train"))) == set(range(20))
    kill_and_continue(tmp_path / "run", 2, *options, "train.workers=2")
    assert_identical(tmp_path / "run", tmp_path / "whole")
    assert result(tmp_path / "run")["metrics"]["samples"] == 7


@pytest.mark.parametrize(
    ("sizes", "options", "words"),
    [
        ([3], "train.max_steps=null", "Set train.max_steps"),
        ([3], "train.exact=true", "train.exact=false"),
        ([0, 0], "seed=0", "no records"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(tmp_path, sizes, options, words):
    write_tars(tmp_path / "tars", sizes)
    train(tmp_path / "run", 1, TARS, options, tars=tmp_path / "tars").fails(words)


def test_a_resume_refuses_a_shard_that_has_changed(tmp_path):
    tars, run = tmp_path / "tars", tmp_path / "run"
    write_tars(tars, [12, 7, 3])
    command = run, 1, "task._target_=toy.Tars"
    train(*command, tars=tars, fault="loss 2 0 SIGTERM").wait()
    tars.rename(tmp_path / "kept")
    write_tars(tars, [11, 8, 3])
    train(*command, tars=tars).fails("has changed")
    shutil.rmtree(tars)
    shutil.copytree(tmp_path / "kept", tars)
    train(*command, tars=tars).ok()
