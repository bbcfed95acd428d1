"""What release b868c15 stored goes on to the results that it reached. CPUs differ a little."""

import json
import os
import shutil

import pytest
import torch
from engine.toys import column, tensors, traced, train
from released.cases import HERE, RUNS, SHARD_SIZES, SWEEP
from safetensors.torch import load_file
from tasks.toy import write_tars

import support
from support import lines, result


def copy_of(name, folder):
    return shutil.copytree(HERE / name, folder / name, symlinks=True)


def assert_reaches(run, name, stored=HERE):
    expected = load_file(stored / "expected" / f"{name}.safetensors")
    reached = tensors(run)
    # A bias before BatchNorm has a gradient of pure rounding, which Adam scales up.
    left_out = ["blocks.0.0.bias", "blocks.1.0.bias", "running_mean"]
    if "ema" in name:  # The releases did not average the statistics.
        left_out.append("running_var")
    for key in [key for key in expected if key.endswith(tuple(left_out))]:
        del expected[key], reached[key]
    torch.testing.assert_close(reached, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_continues(tmp_path, name):
    ranks, overrides = RUNS[name]
    run = copy_of(name, tmp_path)
    stopped = result(run)["step"]
    write_tars(tmp_path / "tars", SHARD_SIZES)
    process = train(run, ranks, *overrides, tars=tmp_path / "tars").ok()
    assert f"Continuing from step {stopped}" in process.stdout
    assert "Warning" not in process.stderr
    assert column(run, "step") == list(range(1, 15))
    assert_reaches(run, name)


def test_the_stored_config_is_enough(tmp_path):
    run = copy_of("frozen_ema", tmp_path)
    (checkpoint,) = run.glob("checkpoints/step_*")
    support.evaluate(tmp_path / "scored", f"checkpoint={checkpoint}").ok()
    support.train(None, f"resume={run}").ok()
    assert_reaches(run, "frozen_ema")


def test_a_sweep_keeps_its_folders_and_finishes(tmp_path):
    sweep = copy_of("sweep", tmp_path)
    support.train(sweep, "task=toy", *SWEEP).ok()
    assert sorted(path.name for path in sweep.glob("[0-9]*")) == ["0", "1", "2"]
    assert [len(result(sweep / job)["starts"]) for job in "012"] == [1, 2, 1]
    for job in range(3):
        assert_reaches(sweep / str(job), f"sweep{job}")


def test_an_evaluation_does_only_what_is_left(tmp_path):
    copy_of("sweep", tmp_path)
    for name, time in json.loads((HERE / "times.json").read_text()).items():
        os.utime(tmp_path / name, ns=(time, time))
    scored = copy_of("evaluation", tmp_path)
    trace = tmp_path / "trace"
    support.evaluate(scored, "checkpoint=sweep/0", cwd=tmp_path, env={"TRACE": trace}).ok()
    assert traced(trace, "predicted") == [4, 5, 6]
    expected = lines(HERE / "expected" / "predictions.jsonl")
    predictions = lines(scored / "predictions.jsonl")
    assert predictions == [pytest.approx(one, abs=1e-5) for one in expected]


def test_a_checkpoint_can_be_forked(tmp_path):
    run = copy_of("frozen_ema", tmp_path)
    support.train(tmp_path / "same", f"fork={run}").ok()
    assert_reaches(tmp_path / "same", "frozen_ema")
    support.train(tmp_path / "slower", f"fork={run}", "optim.lr=0.005").ok()
    rates = [column(tmp_path / name, "train/lr")[-1] for name in ("slower", "same")]
    assert 10 * rates[0] == pytest.approx(rates[1])
