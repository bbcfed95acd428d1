"""A key that is added to conf/ after a run was stored."""

import json
import shutil

import pytest

from muster.runs.reuse import fixed_keys
from support import ROOT, TASKS, Process, result, train


class Conf:
    """A user's folder of configs, which a test edits between commands."""

    def __init__(self, path):
        self.path = shutil.copytree(TASKS, path / "conf")
        self.out = path / "out"

    def add(self, file, after, line):
        text = (self.path / file).read_text()
        (self.path / file).write_text(text.replace(f"{after}\n", f"{after}\n{line}\n", 1))

    def train(self, *words):
        where = "hydra.sweep.dir" if "-m" in words else "hydra.run.dir"
        command = ROOT / "train.py", "--config-dir", self.path, *words
        return Process(*command, "task=probe", f"{where}={self.out}")


@pytest.fixture
def conf(tmp_path):
    return Conf(tmp_path)


@pytest.mark.slow
def test_a_new_key_is_fine_at_its_default_and_a_change_at_any_other(conf, alone):
    shutil.copytree(alone, conf.out, symlinks=True)
    conf.add("task/probe.yaml", "task:", "  critic_every: 5\n  twice: ${train.batch_size}")
    assert "Already completed" in conf.train().ok().stdout
    conf.train("task.critic_every=2").fails("task.critic_every (was not set, now 2)")
    conf.train("task.critic_every=null").fails("task.critic_every")
    conf.train("+task.unheard_of=0").fails("task.unheard_of")


@pytest.mark.slow
def test_another_file_with_one_more_key_is_another_config(conf, alone):
    shutil.copytree(alone, conf.out, symlinks=True)
    (conf.path / "model" / "wider.yaml").write_text("defaults: [probe, _self_]\nwider: true\n")
    conf.train("model=wider").fails("model.wider")
    (conf.path / "experiment").mkdir()
    (conf.path / "experiment" / "x.yaml").write_text("# @package _global_\nmodel: {wider: true}\n")
    conf.train("experiment=x").fails("model.wider")


@pytest.mark.slow
def test_a_sweep_finds_its_folders_after_each_new_key(conf):
    conf.train("-m", "seed=0,1").ok()
    for key in ("first", "second"):
        conf.add("task/probe.yaml", "  lr: 0.05", f"{key}_every: 1")
        assert "Starting" not in conf.train("-m", "seed=1,0").ok().stdout
    conf.train("-m", "seed=1", "first_every=1,2").ok()
    jobs = json.loads((conf.out / "sweep.json").read_text())["jobs"]
    assert [job["values"].get("first_every") for job in jobs] == [None, 1, 2]
    assert [len(result(conf.out / job["folder"])["starts"]) for job in jobs] == [1, 1, 1]


def test_a_users_key_is_not_free_because_of_its_name():
    config = {"train": {"critic_every": 5, "log_every": 1}, "data": {"workers": 2}}
    free = {"guards": {"weights": False}, "eval": {"workers": 1}}
    assert fixed_keys(config | free) == {"train.critic_every": 5, "data.workers": 2}


def test_a_warm_up_that_is_null_is_one_that_is_absent():
    schedule = {"warmup_ratio": None, "warmup_epochs": 1}
    assert fixed_keys({"schedule": schedule}) == {"schedule.warmup_epochs": 1}


def test_a_task_that_is_put_in_the_default_ones_place_gets_no_new_key(tmp_path):
    own = "task._target_=toy.Toy", "~task.augment", "objective.metric=null", "model=toy"
    train(tmp_path, *own, "train.max_steps=2").ok()
