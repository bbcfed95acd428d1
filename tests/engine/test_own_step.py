"""`trainer._target_`: a step of the user's own keeps the promises, or the run stops."""

import pytest

from support import evaluate, local, result, train, weights

SHORT = "train.max_steps=6", "train.checkpoint_every=2"


def test_its_draws_and_its_state_are_the_same_after_a_kill_and_on_two_ranks(tmp_path):
    options = *SHORT, "trainer._target_=trainers.Noisy", "train.exact=true"
    train(tmp_path / "whole", *options).ok()
    assert train(tmp_path / "cut", *options, env={"KILL": 5}).wait().code == -9
    train(None, f"resume={tmp_path}/cut", *local(2)).ok()
    assert result(tmp_path / "cut")["starts"][-1]["step"] in (2, 4)
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")
    evaluate(tmp_path / "scored", f"checkpoint={tmp_path}/cut").ok()


def test_a_second_gradient_gets_the_batch_as_it_was(tmp_path):
    options = *SHORT, "task._target_=trainers.ChangesItsBatch"
    train(tmp_path / "once", *options).ok()
    train(tmp_path / "twice", *options, "trainer._target_=trainers.Twice").ok()
    assert weights(tmp_path / "twice") == weights(tmp_path / "once")


def test_a_step_that_forgets_the_other_ranks_is_stopped(tmp_path):
    options = *SHORT, "trainer._target_=trainers.ByHand"
    train(tmp_path / "alone", *options).ok()
    assert train(tmp_path / "two", *options, *local(2)).fails("differ").code == 2


@pytest.mark.parametrize(
    ("override", "cause"),
    [("trainer._target_=trainers.Tally", "Name a subclass"), ("+trainer.rho=1", "trainer keys")],
)
def test_a_bad_trainer_is_named(tmp_path, override, cause):
    train(tmp_path, override).fails(cause)
