"""Each sample exactly once, the same on any number of ranks, and no prediction lost."""

import os
import shutil

import pytest
import torch
from engine.toys import INTERRUPTED, ROUGH, evaluate, tensors, traced

import support
from support import lines, result

MANY = "task.held_out=41"


@pytest.fixture(scope="module")
def run(unbroken):
    return unbroken(1, *ROUGH)


@pytest.fixture(scope="module")
def reference(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    evaluate(folder, 1, run, MANY).ok()
    return folder


def assert_same(folder, reference):
    assert lines(folder / "predictions.jsonl") == lines(reference / "predictions.jsonl")
    assert result(folder)["metrics"] == result(reference)["metrics"]
    assert not (folder / "predictions.partial").exists()


@pytest.mark.parametrize(("ranks", "workers"), [(2, 2), (3, 0)])
def test_each_sample_once_and_in_order(tmp_path, run, reference, ranks, workers):
    folder, trace = tmp_path / "scored", tmp_path / "trace"
    evaluate(folder, ranks, run, MANY, f"eval.workers={workers}", trace=trace).ok()
    assert sorted(traced(trace, "predicted")) == list(range(41))
    predictions = lines(folder / "predictions.jsonl")
    assert [(one["id"], one["index"]) for one in predictions] == [(n, n) for n in range(41)]
    assert_same(folder, reference)


@pytest.mark.slow
def test_more_ranks_than_samples_with_batch_norm(tmp_path, run):
    for ranks in (1, 3):
        evaluate(tmp_path / str(ranks), ranks, run, "task.held_out=1").ok()
    assert result(tmp_path / "3")["metrics"]["samples"] == 1
    assert_same(tmp_path / "3", tmp_path / "1")


@pytest.mark.slow
def test_a_runs_metrics_are_those_of_its_final_weights(tmp_path, unbroken):
    evaluate(tmp_path, 1, unbroken(2, *ROUGH)).ok()
    assert result(tmp_path)["metrics"] == result(unbroken(2, *ROUGH))["metrics"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "deed", "then"), [(1, "SIGKILL", 3), (1, "SIGINT", 1), (2, "all:SIGTERM", 1)]
)
def test_it_continues_with_the_batches_that_are_left(tmp_path, run, reference, ranks, deed, then):
    folder, paced = tmp_path / "scored", (MANY, "task.pause=0.01")
    first = evaluate(folder, ranks, run, *paced, fault=f"predict 4 any {deed}").wait()
    assert first.code == (-9 if deed == "SIGKILL" else INTERRUPTED), first.output
    kept = {unit for unit, *_ in lines(folder / "predictions.partial")[1:]}
    assert len(kept) >= (3 if deed == "SIGKILL" else 4)
    with (folder / "predictions.partial").open("a") as file:
        file.write('[20, [{"index": 4')
    evaluate(folder, then, run, *paced, trace=tmp_path / "trace").ok()
    assert sorted(traced(tmp_path / "trace", "predicted")) == [
        n for n in range(41) if n // 2 not in kept
    ]
    assert_same(folder, reference)


@pytest.mark.slow
def test_arrays_reach_score_as_arrays_across_ranks_and_a_kill(tmp_path, run):
    folder = tmp_path / "scored"
    options = MANY, "task._target_=embeddings.Embeddings", "task.pause=0.01"
    evaluate(tmp_path / "alone", 1, run, *options).ok()
    metrics = result(tmp_path / "alone")["metrics"]
    assert (metrics["bytes"], metrics["pixels"]) == (41 * 3 * 2, 5 * sum(range(41)))
    assert evaluate(folder, 2, run, *options, fault="predict 4 1 SIGKILL").wait().code != 0
    evaluate(folder, 3, run, *options, trace=tmp_path / "trace").ok()
    assert 0 < len(set(traced(tmp_path / "trace", "predicted"))) < 41
    assert_same(folder, tmp_path / "alone")
    arrays = [(one / "predictions.bin").read_bytes() for one in (folder, tmp_path / "alone")]
    assert arrays[0] == arrays[1]
    assert not list(folder.glob("*partial*"))


@pytest.mark.slow
def test_a_crash_in_scoring_loses_no_prediction(tmp_path, run, reference):
    folder, trace = tmp_path / "scored", tmp_path / "trace"
    assert evaluate(folder, 2, run, MANY, fault="score 1 0 raise").wait().code == 1
    assert lines(folder / "predictions.jsonl") == lines(reference / "predictions.jsonl")
    evaluate(folder, 1, run, MANY, trace=trace).ok()
    assert not traced(trace, "predicted")
    assert_same(folder, reference)


@pytest.mark.slow
def test_predictions_of_other_weights_are_not_reused(tmp_path, run, unbroken, reference):
    folder, file = tmp_path / "scored", tmp_path / "weights.safetensors"
    options = "task=toy", MANY, *ROUGH
    shutil.copy(unbroken(2, *ROUGH) / "model.safetensors", file)
    evaluate(folder, 1, file, *options, fault="predict 4 0 SIGKILL").wait()
    shutil.copy(run / "model.safetensors", file)
    assert "starts again" in evaluate(folder, 1, file, *options).ok().stderr
    assert_same(folder, reference)


@pytest.mark.slow
def test_a_state_dict_from_a_wrapped_model(tmp_path, run, reference):
    wrapped = {f"module._orig_mod.{name}": value for name, value in tensors(run).items()}
    torch.save({"state_dict": wrapped, "epoch": 3}, tmp_path / "old.pt")
    evaluate(tmp_path / "scored", 1, tmp_path / "old.pt", "task=toy", MANY, *ROUGH).ok()
    assert_same(tmp_path / "scored", reference)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_weights_file_runs_no_code(tmp_path):
    torch.save({"head.weight": MakesFolder(str(tmp_path / "ran"))}, tmp_path / "code.pt")
    evaluate(tmp_path / "scored", 1, tmp_path / "code.pt", "task=toy").fails(
        "code.pt", "holds no state dict"
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_weights_of_another_model_are_refused(tmp_path, run):
    evaluate(tmp_path, 1, run, "model.rough=false").fails("does not fit the model", "blocks.0.1")


@pytest.mark.slow
def test_a_file_of_predictions_is_scored_without_a_model(tmp_path, reference):
    file = f"predictions={reference / 'predictions.jsonl'}"
    support.evaluate(tmp_path / "scored", "task=toy", MANY, file, "model._target_=no.such").ok()
    assert_same(tmp_path / "scored", reference)
    support.evaluate(tmp_path / "other", "task=toy", file).fails("41 predictions for 7 samples")
    support.evaluate(tmp_path / "part", "task=toy", file, "eval.limit=2").fails("eval.limit=null")
