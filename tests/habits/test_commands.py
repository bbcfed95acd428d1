"""Habits at the command line, and on several ranks."""

import shutil

import pytest
import yaml
from engine.toys import INTERRUPTED, column
from habits.running import files_of

import support
from support import evaluate, lines, local, muster, result, weights

pytestmark = pytest.mark.slow
SECRET = "hf_0123456789abcdef"


def train(folder, *overrides, task="Classifier", **env):
    chosen = "task=classifier", f"task._target_=classifier.{task}"
    return support.train(folder, *chosen, *overrides, env=env)


def test_a_limit_for_training_does_not_limit_the_final_score(tmp_path):
    run = tmp_path / "run"
    train(run, "eval.limit=20").ok()
    evaluate(tmp_path / "all", f"checkpoint={run}").ok()
    assert result(tmp_path / "all")["metrics"]["samples"] == 200
    limited = evaluate(tmp_path / "some", f"checkpoint={run}", "eval.limit=30").ok()
    assert result(tmp_path / "some")["metrics"]["samples"] == 30
    assert "first 30" in limited.output
    assert "first 20" in muster("status", run).ok().stdout


def test_corrected_data_is_evaluated_again_and_the_same_data_is_not(tmp_path):
    run, scored = tmp_path / "run", tmp_path / "scored"
    train(run).ok()
    evaluate(scored, f"checkpoint={run}").ok()
    first = result(scored)["metrics"], (scored / "predictions.jsonl").stat().st_mtime_ns
    evaluate(scored, f"checkpoint={run}").ok()
    assert (result(scored)["metrics"], (scored / "predictions.jsonl").stat().st_mtime_ns) == first
    for folder in (scored, tmp_path / "fresh"):
        evaluate(folder, f"checkpoint={run}", env={"EVAL_SEED": 2}).ok()
    assert result(scored)["metrics"] == result(tmp_path / "fresh")["metrics"] != first[0]


def test_random_predictions_never_stand_for_another_batch_size(tmp_path):
    run, scored = tmp_path / "run", tmp_path / "scored"
    train(run, task="GuessesAtRandom").ok()
    evaluate(tmp_path / "fresh", f"checkpoint={run}", "eval.batch_size=7").ok()
    evaluate(scored, f"checkpoint={run}", "eval.batch_size=50").ok()
    again = evaluate(scored, f"checkpoint={run}", "eval.batch_size=7").wait()
    if again.code:
        again.fails("eval.batch_size")
    else:
        assert result(scored)["metrics"] == result(tmp_path / "fresh")["metrics"]


@pytest.mark.parametrize("fault", ["cut short", "an id twice"])
def test_a_file_that_does_not_cover_the_data_is_not_scored(tmp_path, fault):
    train(tmp_path / "run").ok()
    evaluate(tmp_path / "scored", f"checkpoint={tmp_path / 'run'}").ok()
    file = tmp_path / "scored" / "predictions.jsonl"
    assert len(lines(file)) == 200
    evaluate(tmp_path / "whole", "task=classifier", f"predictions={file}").ok()
    assert result(tmp_path / "whole")["metrics"] == result(tmp_path / "scored")["metrics"]
    rows = file.read_text().splitlines(keepends=True)
    file.write_text("".join(rows[:150] if fault == "cut short" else rows[:199] + rows[:1]))
    evaluate(tmp_path / "broken", "task=classifier", f"predictions={file}").fails("200")


def test_score_may_not_read_what_each_rank_has_added_up(tmp_path):
    train(tmp_path / "scored", *local(2), task="ScoresItsTally").fails("changes self.seen")
    train(tmp_path / "unused", *local(2), task="Tallies").ok()


def test_a_finished_run_without_checkpoints_is_not_overwritten(tmp_path):
    train(tmp_path).ok()
    shutil.rmtree(tmp_path / "checkpoints")
    before = weights(tmp_path), column(tmp_path), result(tmp_path), files_of(tmp_path, "*.yaml")
    train(tmp_path, "train.max_steps=50").fails("checkpoint")
    after = weights(tmp_path), column(tmp_path), result(tmp_path), files_of(tmp_path, "*.yaml")
    assert after == before


def test_a_collective_in_score_is_named_at_once(tmp_path):
    process = train(tmp_path, *local(2), task="GathersInScore").wait(100)
    assert process.code == 1
    assert "score()" in result(tmp_path)["cause"]


def test_a_collective_in_the_loss_is_refused_only_in_exact_mode(tmp_path):
    train(tmp_path / "ddp", *local(2), task="ReducesInLoss").ok()
    exact = train(tmp_path / "exact", *local(2), "train.exact=true", task="ReducesInLoss").wait()
    assert exact.code != 0
    assert "all_reduce" in exact.stderr


def test_fsdp_leaves_a_users_exception_as_it_is(tmp_path):
    train(tmp_path, *local(2), "train.strategy=fsdp", task="ComplainsOfSharding").wait()
    assert "RuntimeError: my own sharding is wrong\n" in result(tmp_path)["cause"]


def test_fsdp_takes_a_parameter_of_no_elements(tmp_path):
    train(tmp_path / "alone").ok()
    train(tmp_path / "fsdp", *local(2), "train.strategy=fsdp", task="HasAnEmptyParameter").ok()
    assert column(tmp_path / "fsdp") == pytest.approx(column(tmp_path / "alone"), abs=1e-4)


def test_an_optimizer_that_shards_itself_is_refused_by_name(tmp_path):
    zero = "optim._target_=torch.distributed.optim.ZeroRedundancyOptimizer"
    train(tmp_path, *local(2), zero).fails("ZeroRedundancyOptimizer", "train.strategy=fsdp")


def test_check_says_that_mixup_follows_the_ranks():
    command = "check", "--config-dir", support.TASKS, "task=classifier"
    assert "mixup" in muster(*command, "task._target_=classifier.MixesUp").wait().output.lower()
    assert "mixup" not in muster(*command).ok().output.lower()


def test_a_fork_has_its_own_patience(tmp_path):
    train(tmp_path / "run", "optim.lr=0", "train.patience=2", "train.max_steps=100").ok()
    last = max(tmp_path.glob("run/checkpoints/step_*"))
    support.train(tmp_path / "fork", f"fork={last}", "optim.lr=0.01").ok()
    assert result(tmp_path / "fork")["metrics"]["accuracy"] > 0.9


def test_optuna_follows_the_objective(tmp_path):
    search = "-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "optim.lr=choice(0.0,0.01)"
    search += ("hydra.sweeper.sampler.seed=0",)
    for mode, best in ("min", 0.01), ("max", 0.0):
        train(tmp_path / mode, *search, f"objective.mode={mode}").ok()
        found = yaml.safe_load((tmp_path / mode / "optimization_results.yaml").read_text())
        assert found["best_params"] == {"optim.lr": best}
    conflict = train(tmp_path / "both", *search, "hydra.sweeper.direction=maximize")
    conflict.fails("hydra.sweeper.direction", "objective.mode")


@pytest.mark.parametrize("how", [local(1), local(2), ("-m", "seed=1,2")])
def test_a_token_reaches_the_task_and_no_file_or_message(tmp_path, how):
    command = tmp_path, *how, "task.token=${oc.env:HF_TOKEN}"
    task = "ChecksItsToken"
    denied = train(*command, task=task, HF_TOKEN=SECRET, DENIED=1).wait()
    assert "has expired" in denied.output
    assert SECRET not in denied.output
    assert train(*command, task=task, HF_TOKEN=SECRET, STOP=15).wait().code != 0
    train(*command, task=task, HF_TOKEN=f"{SECRET}_renewed").ok()
    muster("report", tmp_path, cwd=tmp_path).ok()
    assert not [file for file, data in files_of(tmp_path).items() if SECRET.encode() in data]


def test_a_run_is_exported_from_any_folder(tmp_path):
    assert train(tmp_path / "run", STOP=15).wait().code == INTERRUPTED
    train(tmp_path / "run").ok()
    muster("export", "run", "exported", cwd=tmp_path).ok()
    assert (tmp_path / "exported" / "model.safetensors").exists()
