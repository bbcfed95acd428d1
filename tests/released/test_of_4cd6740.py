"""What release 4cd6740 stored goes on to the results that it reached."""

import json
import os
import shutil

import pytest
from engine.toys import column, slow, traced
from released.of_4cd6740.runs import HERE, RUNS, SWEEP, write_data
from released.test_released import assert_reaches
from tasks.toy import write_tars

import support
from support import lines, local, result

COMMON = "task=toy", "train.keep_checkpoints=1"
QUICK = "exact", "mixture", "ema"


def copy_of(name, folder):
    return shutil.copytree(HERE / name, folder / name, symlinks=True)


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in RUNS])
def test_an_interrupted_run_continues(tmp_path, name):
    ranks, overrides = RUNS[name]
    run = copy_of(name, tmp_path)
    stopped = result(run)["step"]
    write_data(tmp_path, write_tars)
    command = *COMMON, *overrides, *local(ranks)
    process = support.train(run, *command, cwd=tmp_path, env={"TARS": "tars"}).ok()
    assert f"Continuing from step {stopped}" in process.stdout
    assert column(run, "step") == list(range(1, 15))
    assert_reaches(run, name, HERE)
    if name != "ema":
        expected = json.loads((HERE / "expected" / "metrics.json").read_text())[name]
        assert result(run)["metrics"] == pytest.approx(expected, rel=1e-2)


@pytest.mark.slow
def test_a_checkpoint_that_holds_the_flag_of_transformers_is_evaluated_with_its_hooks(tmp_path):
    run = copy_of("llama", tmp_path)
    (checkpoint,) = run.glob("checkpoints/step_*")
    support.evaluate(tmp_path / "stored", f"checkpoint={checkpoint}").ok()
    fresh = tmp_path / "fresh"
    support.train(fresh, *COMMON, *RUNS["llama"][1], env={"FAULT": "loss 4 0 SIGTERM"}).wait()
    support.evaluate(tmp_path / "scored", f"checkpoint={fresh}/checkpoints/{checkpoint.name}").ok()
    expected = result(tmp_path / "scored")["metrics"]
    assert result(tmp_path / "stored")["metrics"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_sweep_keeps_its_folders_and_finishes(tmp_path):
    sweep = copy_of("sweep", tmp_path)
    support.train(sweep, *COMMON, *SWEEP).ok()
    assert sorted(path.name for path in sweep.glob("[0-9]*")) == ["0", "1", "2"]
    assert [len(result(sweep / job)["starts"]) for job in "012"] == [1, 2, 1]
    for job in range(3):
        assert_reaches(sweep / str(job), f"sweep{job}", HERE)


def test_an_evaluation_does_only_what_is_left(tmp_path):
    copy_of("sweep", tmp_path)
    for name, time in json.loads((HERE / "times.json").read_text()).items():
        os.utime(tmp_path / name, ns=(time, time))
    scored = copy_of("evaluation", tmp_path)
    # The toy task has been edited since, which would start the evaluation again.
    provenance = json.loads((scored / "provenance.json").read_text())
    for start in provenance["starts"]:
        start["code"] = {}
    (scored / "provenance.json").write_text(json.dumps(provenance))
    trace = tmp_path / "trace"
    support.evaluate(scored, "checkpoint=sweep/0", cwd=tmp_path, env={"TRACE": trace}).ok()
    assert traced(trace, "predicted") == [4, 5, 6]
    expected = lines(HERE / "expected" / "predictions.jsonl")
    predictions = lines(scored / "predictions.jsonl")
    assert predictions == [pytest.approx(one, abs=1e-5) for one in expected]
