"""What the checks find in a task with one fault, and that they pass what the docs call normal."""

from contextlib import closing
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module

from muster.app import config
from muster.check.checks import Checks
from muster.check.command import shorten
from muster.check.interpreters import Interpreters
from muster.check.remedies import (
    EVALUATED,
    FIRST,
    HASHES,
    HELD_OUT,
    LOADED,
    RANKS,
    RESUMED,
    SPLIT,
    TWICE,
    WORKERS,
)
from muster.launch import Job

HERE = Path(__file__).parent
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("check")]


@pytest.fixture(scope="module")
def interpreters(tmp_path_factory):
    """One set for all tests, which saves their start."""
    with closing(Interpreters(tmp_path_factory.mktemp("interpreters"))) as started:
        yield started


@pytest.fixture
def checks_of(interpreters, tmp_path):
    def make(case):
        name, *overrides = case.split()
        lines = [f"hydra.searchpath=[file://{HERE}]", "task=points", f"task._target_=faults.{name}"]
        with initialize_config_module("muster.conf", version_base="1.3"):
            values = config.to_container(compose("train", [*lines, *overrides]))
        config.check("train", values)
        job = Job("", values, config.dist_config(values["dist"]), "", {}, [str(HERE)])
        return Checks(job, shorten(values), interpreters, tmp_path)

    return make


ON_PLATEAU = "+schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau +schedule.patience=0"
NORMAL = {
    "Sound train.batch_size=48": [SPLIT],  # The second batch is a short one.
    "Sound": [TWICE, RESUMED, WORKERS, HASHES, SPLIT, EVALUATED, LOADED, RANKS, HELD_OUT],
    "Sound train.exact=true train.micro_batch_size=4 train.ema=0.9": [SPLIT, LOADED, RANKS],
    "Sound train.strategy=fsdp train.activation_checkpointing=true": [SPLIT, RANKS],
    f"Sound {ON_PLATEAU} +schedule.threshold=2": [EVALUATED],
    "VeryNoisy train.batch_size=8": [SPLIT],
    "Contrastive train.micro_batch_size=6": [SPLIT, RANKS],
    "DividedAlready": [SPLIT],
    "Phases": [SPLIT, RANKS],
    "ReversedGradient": [SPLIT],
    "SavedCounter": [RESUMED],
    "SavedGenerator": [RESUMED, SPLIT, RANKS],
    "ScoresAll": [LOADED],
    "Streams": [RESUMED, WORKERS, SPLIT, RANKS, HELD_OUT],
}


@pytest.mark.parametrize("case", NORMAL)
def test_what_the_docs_call_normal_passes(checks_of, case):
    checks = checks_of(case)
    for name in (FIRST, *NORMAL[case]):
        verdict = checks.attempt(name)
        assert verdict.outcome == "ok", (name, verdict.text)


MEAN = {SPLIT: "a mean for a sum"}
FAULTS = {
    "Mean train.micro_batch_size=1 +model.norm=false": MEAN,
    "MeanWithCountOfOne": MEAN,
    "MeanWithNoCount": {SPLIT: "returns a mean with None for its count"},
    "MeanTerm": {SPLIT: "the logged term entropy"},
    "Mixup": {SPLIT: "as mixup does"},
    "NotGathered": {SPLIT: "gather_features"},
    "NotGathered train.micro_batch_size=1 +model.norm=false": {SPLIT: "gather_features"},
    "ClippedGradient": {SPLIT: "not linear"},
    "DecayInLoss": {SPLIT: "change 0.weight"},
    "Counter": {RESUMED: "The saved state lacks task.steps"},
    "Generator": {RESUMED: "The saved state lacks task.generator"},
    "Unseeded": {TWICE: "in the loss: in step 1"},
    "AsksForRank": {RANKS: "in the loss: in step 1"},
    "EvaluatesInTrainingMode": {EVALUATED: "changes the model's 1.running_mean"},
    "UnsavedScale": {LOADED: "predict() gives another 'loss'"},
    "TalliesOnTheTask": {RANKS: "score() gives another samples"},
    "IdsFromSet": {HASHES: "in the data", RANKS: "is not the same on rank 0 and rank 1"},
    "GeneratorInData": dict.fromkeys([RESUMED, WORKERS, RANKS], "in the data"),
    "DiesOnTwoRanks": {RANKS: "rank 1 died"},
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_is_found_with_its_place(checks_of, case):
    checks = checks_of(case)
    assert checks.attempt(FIRST).outcome == "ok"
    for name, words in FAULTS[case].items():
        verdict = checks.attempt(name)
        assert verdict.outcome == "FAILED", name
        assert words in verdict.text + verdict.remedy


@pytest.mark.parametrize(
    "case",
    ["Mean", "NoisyMean", "VeryNoisyMean train.batch_size=8", "ContrastiveMean", "PhasesMean"],
)
def test_a_mean_for_a_sum_stops_the_first_run(checks_of, case):
    ((name, verdict),) = checks_of(case)
    assert (name, verdict.outcome) == (FIRST, "FAILED")
    assert "returns a mean" in verdict.text


def test_an_error_in_the_first_run_is_the_only_finding(checks_of):
    ((name, verdict),) = checks_of("Crashes")
    assert (name, verdict.outcome) == (FIRST, "FAILED")
    assert "faults.py" in verdict.text
    assert "KeyError: 'teacher'" in verdict.text


def test_a_hang_is_a_finding_and_the_checks_go_on(checks_of):
    checks = checks_of("HangsInWorkers")
    checks.attempt(FIRST)
    patience = checks.patience
    checks.patience = 1
    assert "hung" in checks.attempt(WORKERS).text
    checks.patience = patience
    assert checks.attempt(LOADED).outcome == "ok"


def test_unsaved_state_with_no_effect_is_only_mentioned(checks_of):
    checks = checks_of("IdleCounter")
    checks.attempt(FIRST)
    verdict = checks.attempt(RESUMED)
    assert verdict.outcome == "ok"
    assert "task.steps" in verdict.text


def test_a_task_that_only_evaluates_gets_the_checks_that_apply(checks_of):
    outcomes = {name: verdict.outcome for name, verdict in checks_of("OnlyEvaluates")}
    assert outcomes == dict.fromkeys([FIRST, TWICE, WORKERS, HASHES, RANKS], "ok")
