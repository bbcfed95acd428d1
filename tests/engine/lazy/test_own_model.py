"""A user's own model is built, loaded, evaluated and saved in shards."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from engine.lazy.large import WIDTH, Net
from engine.toys import column
from gpu import cards

import muster
import support
from support import lines, local, result

HERE = Path(__file__).parent
FSDP = "train.strategy=fsdp", "train.freeze=[blocks.0.*,blocks.2.linear.weight]"
INDEX = "model.safetensors.index.json"

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("shards")]


def start(script, folder, ranks, *overrides, kill=""):
    command = support.ROOT / script, "--config-dir", HERE, f"hydra.run.dir={folder}"
    env = {"PYTHONPATH": f"{support.ROOT}:{support.ROOT}/tests", "KILL": kill}
    return support.Process(*command, *local(ranks), *overrides, env=env)


def train(folder, ranks, *overrides, **options):
    return start("train.py", folder, ranks, "task=large", *FSDP, *overrides, **options)


def state(path, *overrides):
    return muster.load(path, *overrides).state_dict()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    train(folder, 1).ok()
    return folder


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """It began on three ranks, was killed, and ended on two."""
    folder = tmp_path_factory.mktemp("sharded")
    assert train(folder, 3, kill="step 5").wait().code not in (0, 2)
    assert (
        len(json.loads((folder / "frozen.safetensors.index.json").read_text())["weight_map"]) == 5
    )
    assert "Continuing from step" in train(folder, 2).ok().stdout
    return folder


def test_it_learns_and_scores_what_one_rank_does(alone, sharded):
    assert set(column(sharded, "train/deferred")) == {4}
    assert column(sharded, "eval/whole") == [0, 0]
    for key in ("train/loss", "eval/sum", "train/drawn"):
        assert column(sharded, key) == pytest.approx(column(alone, key), rel=1e-4)
    assert len(column(sharded, "train/drawn")) == 2


def test_its_weights_are_in_parts_that_everything_takes(alone, sharded, tmp_path):
    assert (alone / "model.safetensors").exists()
    assert not (sharded / "model.safetensors").exists() and not list(sharded.glob("frozen*"))
    parts = set(json.loads((sharded / INDEX).read_text())["weight_map"].values())
    assert {file.name for file in sharded.glob("*.safetensors")} == parts and len(parts) == 2
    for name in ("", INDEX, "model.safetensors", "checkpoints/step_00000006"):
        torch.testing.assert_close(state(sharded / name), state(alone), atol=1e-4, rtol=0)

    # A longer copy under DDP takes its frozen weights from the parts, and ends in one file.
    longer = f"resume={sharded}", "train.max_steps=7", "train.strategy=ddp"
    start("train.py", tmp_path, 2, *longer).ok()
    assert [file.name for file in tmp_path.glob("*.safetensors*")] == ["model.safetensors"]
    assert state(tmp_path)["blocks.0.linear.weight"].equal(state(alone)["blocks.0.linear.weight"])


def test_an_evaluation_in_shards_continues_after_a_kill(sharded, tmp_path):
    options = f"checkpoint={sharded}/checkpoints/step_00000006", "eval.strategy=fsdp"
    start("evaluate.py", tmp_path / "one", 1, *options).ok()
    assert start("evaluate.py", tmp_path / "many", 4, *options, kill="sample 10").wait().code
    assert lines(tmp_path / "many" / "predictions.partial")[1:]
    start("evaluate.py", tmp_path / "many", 3, *options).ok()
    one, many = (lines(tmp_path / name / "predictions.jsonl") for name in ("one", "many"))
    assert [row["sum"] for row in many] == pytest.approx([row["sum"] for row in one], rel=1e-6)
    assert result(tmp_path / "many")["metrics"]["whole"] == 0


def test_each_rank_checks_the_frozen_rows_that_it_reads(sharded, tmp_path):
    run = shutil.copytree(sharded, tmp_path / "run", symlinks=True)
    name = "blocks.2.linear.weight"
    part = run / json.loads((run / INDEX).read_text())["weight_map"][name]
    last_row = state(run)[name][-1].numpy().tobytes()
    part.write_bytes(part.read_bytes().replace(last_row, last_row[::-1]))
    train(run, 3, "train.max_steps=7").fails(name, "replaced or damaged")


def test_a_pickle_fills_it_and_a_new_head_is_the_same_on_any_ranks(tmp_path):
    given = Net(outputs=3).to(torch.bfloat16).state_dict()
    torch.save({"model": given}, tmp_path / "given.pt")
    options = f"train.init_from={tmp_path}/given.pt", "train.max_steps=1", "optim.lr=0"
    train(tmp_path / "one", 1, *options).ok()
    process = train(tmp_path / "three", 3, *options, "eval.strategy=ddp").ok()
    assert "head.weight" in process.stderr
    found = state(tmp_path / "three")
    torch.testing.assert_close(found, state(tmp_path / "one"), atol=0, rtol=0)
    assert found["blocks.1.linear.weight"].equal(given["blocks.1.linear.weight"].float())
    assert 0.25 < found["head.weight"].std() < 0.35
    assert column(tmp_path / "three", "eval/whole") == [2]


def test_bf16_with_norms_and_no_whole_copy_that_stays(tmp_path):
    options = "task._target_=engine.lazy.large.CountsCopies", "+model.normed=true"
    options += "train.precision=bf16", "eval.strategy=ddp"
    ways = {"ddp": "train.strategy=ddp", "fsdp": "train.strategy=fsdp"}
    ways["recomputed"] = "train.activation_checkpointing=true"
    for name, way in ways.items():
        train(tmp_path / name, 2, *options, way).ok()
        assert column(tmp_path / name) == pytest.approx(column(tmp_path / "ddp"), rel=0.05)
        for key in ("train/kept", "train/alive"):
            assert any(column(tmp_path / name, key)) == (name == "ddp"), key
    assert {value.dtype for value in muster.load(tmp_path / "fsdp").parameters()} == {torch.float32}


def test_a_fork_starts_from_shards(alone, sharded, tmp_path):
    for ranks, run in ((1, alone), (3, sharded)):
        options = f"fork={run}/checkpoints/step_00000004", "optim.lr=0.02", "train.max_bad_steps=1"
        start("train.py", tmp_path / str(ranks), ranks, *options).ok()
    assert column(tmp_path / "3") == pytest.approx(column(tmp_path / "1"), rel=1e-4)
    assert column(tmp_path / "3")[-1] != pytest.approx(column(sharded)[-1], rel=1e-4)
    torch.testing.assert_close(state(tmp_path / "3"), state(tmp_path / "1"), atol=1e-4, rtol=0)


def test_on_the_simulated_device(alone, tmp_path):
    simulated = cards.Machine("sim")
    command = support.ROOT / "train.py", "--config-dir", HERE, f"hydra.run.dir={tmp_path}"
    command += "task=large", *FSDP
    assert -9 in cards.codes(simulated.start(2, *command, KILL="step 5"))
    cards.ok(simulated.start(2, *command))
    simulated.assert_ran(tmp_path)
    torch.testing.assert_close(state(tmp_path), state(alone), atol=1e-4, rtol=0)
    scored = tmp_path / "scored"
    cards.ok(simulated.evaluate(scored, 2, f"checkpoint={tmp_path} eval.strategy=fsdp"))
    assert result(scored)["metrics"] == result(tmp_path)["metrics"]
    assert result(scored)["metrics"]["sum"] == pytest.approx(column(alone, "eval/sum")[-1], 1e-4)


def test_score_may_not_run_a_model_in_shards(tmp_path):
    process = train(tmp_path, 2, "task._target_=engine.lazy.large.RunsInScore").wait()
    assert process.code == 1
    assert "eval.strategy=ddp" in result(tmp_path)["cause"]


def test_a_model_on_the_meta_device_is_refused(tmp_path):
    train(tmp_path, 2, "task._target_=engine.lazy.large.OnMeta").fails("deferred_init = True")


def test_a_task_exports_in_its_own_way(sharded, tmp_path):
    env = {"PYTHONPATH": f"{support.ROOT}:{support.ROOT}/tests"}
    own = "task._target_=engine.lazy.large.OwnExport"
    support.muster("export", sharded, tmp_path, own, env=env).ok()
    x = torch.randn(3, WIDTH)
    torch.testing.assert_close(torch.jit.load(tmp_path / "traced.pt")(x), muster.load(sharded)(x))
