"""The shipped language model task, with finetuning.py's stopwatch."""

from stopwatch import begin_step
from torch import nn

from muster.engine.parts.step import Step
from muster.tasks.language_model import LanguageModel


class Timed(LanguageModel):
    def before_step(self, model: nn.Module, step: Step) -> None:
        begin_step(step.number)
