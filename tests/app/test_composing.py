"""The jobs of a sweep share compositions, and get the configs that they would get alone."""

import pytest
import yaml

from support import ROOT, Process, result, train, train_command

COUNTING = """
import sys
from hydra._internal.config_loader_impl import ConfigLoaderImpl as Loader
from muster import cli

compose = Loader._load_configuration_impl
Loader._load_configuration_impl = lambda *a, **k: print("composing") or compose(*a, **k)
sys.exit(cli.run("train"))
"""


def stored(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "times"),
    [
        ("seed=1", 2),
        ("-m seed=1,2,3 train.clip_grad=1", 3),
        ("-m train.clip_grad=1,2,null", 3),
        ("-m seed=1,2 schedule=constant,linear", 4),
    ],
)
def test_how_often(tmp_path, overrides, times):
    (script := tmp_path / "counting.py").write_text(COUNTING)
    _, *arguments = train_command(tmp_path / "run", "task=probe", *overrides.split())
    assert Process(script, *arguments, cwd=ROOT).ok().stdout.count("composing") == times


@pytest.mark.slow
def test_a_job_of_a_sweep_has_the_config_that_it_would_have_alone(tmp_path):
    same = "task=probe", "train.clip_grad=1", "optim=sgd"
    train(tmp_path / "sweep", "-m", *same, "train.ema=0.5,null").ok()
    for number, ema in enumerate(["0.5", "null"]):
        train(tmp_path / ema, *same, f"train.ema={ema}").ok()
        assert stored(tmp_path / "sweep" / str(number)) == stored(tmp_path / ema)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", ["1", "1,2"])
def test_hydra_mode_makes_a_sweep_without_the_flag(tmp_path, seeds):
    sweep = "hydra.mode=MULTIRUN", f"hydra.sweep.dir={tmp_path}", f"seed={seeds}"
    train(None, "task=probe", *sweep).ok()
    assert result(tmp_path / str(seeds.count(",")))["status"] == "completed"
