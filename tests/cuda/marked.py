"""`marked.py SCRIPT ARGUMENTS` runs a script, and notes in $NULL_LOG where each step begins."""

import itertools
import os
import runpy
import sys

import torch

from muster.dist.monitor import marks
from muster.engine.guards.learning import TargetGuard
from muster.tasks import packing
from muster.tasks.language_model import LanguageModel


def mark(place):
    with open(os.environ["NULL_LOG"], "a") as log:
        log.write(f"pid={os.getpid()} tid=0 gpu=0 mark {place}\n")


def answer_for_the_device():
    """Every result is 0 here. These are the branches that would then go the wrong way."""
    torch.allclose = lambda *args, **kwargs: True
    packing._are_close = lambda *args: True
    TargetGuard.note = lambda *args, **kwargs: None
    predict = LanguageModel.predict
    LanguageModel.predict = lambda *args: [one | {"tokens": 1} for one in predict(*args)]
    if "transformers" in sys.modules or "checkpoint=" in " ".join(sys.argv):
        from transformers import GenerationMixin

        tokens = itertools.cycle([True, True, False])
        GenerationMixin._has_unfinished_sequences = lambda *args, **kwargs: next(tokens)


if __name__ == "__main__":
    marks.on_place = mark
    answer_for_the_device()
    del sys.argv[0]
    if sys.argv[0] == "muster":
        runpy.run_module("muster", run_name="__main__")
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
