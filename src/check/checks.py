"""The ways in which a task is run, each compared with a plain first run."""

import copy
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from muster.errors import InputError
from muster.launch import Job

from .differences import Difference, beyond_rounding, changed, first_difference, only
from .interpreters import Interpreters
from .remedies import (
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
    remedy_for,
)
from .trial import Kind, Trace, Trial, Verdict

# A way has hung if it takes this long, and so many times as long as the first run on top.
PATIENCE_SECONDS = 60
PATIENCE_FACTOR = 10
NO_EVALUATION = Verdict("skipped", "The task has no eval_data().")


class Stopped(Exception):
    """A trial ended with a refusal or an error, which is then the check's finding."""


class Checks:
    def __init__(
        self, job: Job, own_limit: int | None, interpreters: Interpreters, folder: Path
    ) -> None:
        """`job` has been shortened, and `own_limit` is the user's `eval.limit`."""
        self.job = job
        self.own_limit = own_limit
        self.interpreters = interpreters
        self.folder = folder
        self.steps: int = job.config["train"]["max_steps"]
        self.kind: Kind = "train"
        self.verdicts: dict[str, Verdict] = {}
        self.name = ""  # of the check that is under way

    def __iter__(self) -> Iterator[tuple[str, Verdict]]:
        """Each check's name and verdict, as it ends. Raises for bad input."""
        yield FIRST, self.attempt(FIRST)
        if self.has_failed(FIRST):
            return
        for name in list(CHECKS)[1:]:
            if self.kind == "train" or name not in NEED_TRAINING:
                yield name, self.attempt(name)

    def attempt(self, name: str) -> Verdict:
        """Makes one of the CHECKS. The first run must come first."""
        self.name = name
        if self.has_failed(TWICE) and name != HELD_OUT:
            return Verdict("skipped", "It needs a run that can be repeated.")
        try:
            self.verdicts[name] = CHECKS[name](self)
        except Stopped as stop:
            self.verdicts[name] = Verdict("FAILED", f"The run stopped:\n{stop}")
        shutil.rmtree(self.folder / "runs", ignore_errors=True)  # Checkpoints may be large.
        return self.verdicts[name]

    def has_failed(self, name: str) -> bool:
        return name in self.verdicts and self.verdicts[name].outcome == "FAILED"

    # The checks

    def first_run(self) -> Verdict:
        """One rank, with no loader workers and no evaluation until the end."""
        trace = self.run_first()
        if not trace.trains:
            self.kind = "evaluate"
            trace = self.run_first()
        if trace.failure and trace.failure.in_scoring:  # score() may need every sample.
            self.job.config["eval"]["limit"] = self.own_limit
            trace = self.run_first()
        if trace.failure and trace.failure.is_bad_input:
            raise InputError(trace.failure.message)
        (self.first,) = completed([trace])
        self.interpreters.preload(trace.libraries)

        limit = self.job.config["eval"]["limit"]
        evaluation = f"an evaluation of up to {limit} samples" if limit else "a whole evaluation"
        if self.kind == "evaluate":
            return Verdict("ok", f"The task has no train_data(), so this is only {evaluation}.")
        steps = f"{self.steps} steps of {self.job.config['train']['batch_size']} samples"
        return Verdict("ok", f"{steps}, and {evaluation}." if trace.evaluates else f"{steps}.")

    def run_first(self) -> Trace:
        """Its folder stays, for the final weights. It has no time limit, as it may download."""
        shutil.rmtree(self.folder / "first", ignore_errors=True)
        trial = self.trial()
        trial.job.folder = str(self.folder / "first")
        started = time.monotonic()
        trace = self.interpreters.run(trial, None)
        self.patience = PATIENCE_SECONDS + PATIENCE_FACTOR * (time.monotonic() - started)
        return trace

    def twice_over(self) -> Verdict:
        return self.compare(self.run(self.trial()))

    def stopped_and_continued(self) -> Verdict:
        stop = self.steps // 2
        self.run(replace(self.trial(), stop_step=stop))
        trace = self.run(self.trial())
        verdict = self.compare(trace)
        # One that before_step() or loss() sets anew in each step is right again by the end.
        lost = changed(trace.attributes[self.steps], self.first.attributes[self.steps])
        lost = [name for name in lost if name in self.changing_attributes()]
        if not lost:
            return verdict
        text = f"The saved state lacks {', '.join(lost)}"
        if verdict.outcome == "ok":
            return Verdict("ok", f"{text}, which changed nothing in these steps.")
        return replace(verdict, text=f"{text}. {verdict.text.replace('starts', 'shows first')}")

    def changing_attributes(self) -> list[str]:
        return changed(self.first.attributes[0], self.first.attributes[self.steps])

    def evaluating_in_between(self) -> Verdict:
        return self.compare(self.run(self.trial(train={"eval_every": self.steps // 2})))

    def final_weights(self) -> Verdict:
        if not self.first.evaluates:
            return NO_EVALUATION
        return self.compare(self.run(self.evaluation()))

    def with_workers(self) -> Verdict:
        return self.compare(self.run(self.trial(train={"workers": 2}, eval={"workers": 2})))

    def other_hash_seeds(self) -> Verdict:
        trials = [self.trial("one"), self.trial("other")]
        traces = completed(self.interpreters.run_with_other_hash_seeds(trials, self.patience))
        return self.compare(*traces)

    def on_two_ranks(self) -> Verdict:
        verdict = self.training_on_two_ranks() if self.kind == "train" else Verdict("ok")
        can_evaluate = self.first.evaluates and not self.has_failed(LOADED)
        if verdict.outcome == "ok" and can_evaluate:
            traces = self.interpreters.run_on_two_ranks(self.evaluation(), self.patience)
            if difference := first_difference(completed(traces)[0], self.first):
                return self.failure(difference)
        return verdict

    def training_on_two_ranks(self) -> Verdict:
        traces = completed(self.interpreters.run_on_two_ranks(self.trial(), self.patience))
        if self.job.config["train"]["exact"]:
            return self.compare(*traces)
        same = ["initial weights"] if self.first.streams else ["initial weights", "samples"]
        for trace in traces:
            if difference := first_difference(only(trace, *same), self.first):
                return self.failure(difference)
        if self.first.generators:
            name = min(self.first.generators)
            text = f"Each rank draws the same numbers from {name}, so the losses were not compared."
            return Verdict("ok", text)
        main, other = traces
        for step, state in main.task_states.items():
            if names := changed(state, other.task_states[step]):
                return Verdict(
                    "FAILED",
                    f"It starts in the saved state: after step {step}, the ranks differ in "
                    f"{names[0]!r} of the task's state_dict(), and only rank 0's is saved.",
                    remedy_for(self.name, "the saved state"),
                )
        if self.first.streams:
            return Verdict("ok", "A stream has other batches there, so losses were not compared.")

        difference = beyond_rounding(main, self.first)
        if difference and self.has_failed(SPLIT) and self.verdicts[SPLIT].remedy:
            remedy = "Ranks split the batch as micro-batches do, so fix that first."
            return Verdict("FAILED", str(difference), remedy)
        if difference:  # Dropout and BatchNorm follow the split, so one rank must split alike.
            trial = replace(self.trial("alike", guards={"passes": False}), as_two_ranks=True)
            difference = beyond_rounding(main, self.run(replace(trial, last_step=self.steps)))
        return self.failure(difference) if difference else Verdict("ok")

    def with_micro_batches(self) -> Verdict:
        return self.verdict_of("splitting")

    def held_out_data(self) -> Verdict:
        return self.verdict_of("overlap")

    def verdict_of(self, kind: Kind) -> Verdict:
        """For a trial that judges for itself."""
        # A fork of a process whose threads have computed would hang.
        verdict = self.run(replace(self.trial(threads=1), kind=kind)).verdict
        assert verdict
        return verdict

    # What they share

    def trial(self, name: str = "run", **changes: Any) -> Trial:
        """The first run again, with changes to its config, in a folder of this name."""
        config = copy.deepcopy(self.job.config)
        for key, value in changes.items():
            config[key] = config[key] | value if isinstance(value, dict) else value
        return Trial(
            replace(self.job, config=config, folder=str(self.folder / "runs" / name)), self.kind
        )

    def evaluation(self) -> Trial:
        """What evaluate.py would do with the first run's weights."""
        checkpoint = str(self.folder / "first") if self.kind == "train" else None
        return replace(self.trial("evaluation", checkpoint=checkpoint), kind="evaluate")

    def run(self, trial: Trial) -> Trace:
        return completed([self.interpreters.run(trial, self.patience)])[0]

    def compare(self, *traces: Trace) -> Verdict:
        """Whether these did just what the first run did."""
        for trace in traces:
            if difference := first_difference(trace, self.first):
                return self.failure(difference)
        return Verdict("ok")

    def failure(self, difference: Difference) -> Verdict:
        return Verdict("FAILED", str(difference), remedy_for(self.name, difference.place))


CHECKS: dict[str, Callable[[Checks], Verdict]] = {
    FIRST: Checks.first_run,
    TWICE: Checks.twice_over,
    RESUMED: Checks.stopped_and_continued,
    WORKERS: Checks.with_workers,
    HASHES: Checks.other_hash_seeds,
    SPLIT: Checks.with_micro_batches,
    EVALUATED: Checks.evaluating_in_between,
    LOADED: Checks.final_weights,
    RANKS: Checks.on_two_ranks,
    HELD_OUT: Checks.held_out_data,
}
NEED_TRAINING = (RESUMED, SPLIT, EVALUATED, LOADED, HELD_OUT)


def completed(traces: list[Trace]) -> list[Trace]:
    """Raises unless all of them ran to their end."""
    if failures := [trace.failure for trace in traces if trace.failure]:
        cause = min(failures, key=lambda failure: (not failure.is_death, failure.follows_another))
        raise Stopped(cause.message)
    return traces
