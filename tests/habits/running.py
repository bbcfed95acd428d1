"""Trains a variant of the classifier inside the test's own process."""

import os
from unittest import mock

import inprocess

from support import TASKS, result, weights


def target(thing):
    return f"{thing.__module__}.{thing.__name__}"


def train(folder, task, *overrides, stop=0):
    """Returns the metrics, if it has completed."""
    chosen = f"task._target_={target(task)}", "model._target_=tasks.classifier.network"
    optimizer = "optim._target_=torch.optim.AdamW"
    file = TASKS / "task" / "classifier.yaml"
    config = inprocess.config_of(file, *chosen, optimizer, *overrides)
    with mock.patch.dict(os.environ, STOP=str(stop)):
        inprocess.train(folder, config)
    return result(folder).get("metrics")


def assert_continues(folder, task, *overrides):
    train(folder / "whole", task, *overrides)
    train(folder / "cut", task, *overrides, stop=15)
    assert not (folder / "cut" / "model.safetensors").exists()
    train(folder / "cut", task, *overrides)
    assert weights(folder / "cut") == weights(folder / "whole")


def files_of(folder, pattern="**/*"):
    return {file: file.read_bytes() for file in folder.glob(pattern) if file.is_file()}
