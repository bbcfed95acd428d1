"""`muster new`, and mine/ with no flag, as an installed user has them."""

import json
import os
import sys

import pytest

from muster.app import new
from muster.errors import InputError
from support import ROOT, Process, local, result, wait_until, weights


def run(home, *words):
    return Process("muster", *words, cwd=home)


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def home(tmp_path):
    """A working folder with the new task `cats`."""
    folder = tmp_path / "my work"
    folder.mkdir()
    run(folder, "new", "cats").ok()
    return folder


def test_it_trains_and_its_run_is_used_from_any_folder(home, tmp_path):
    run(home, "train", "task=cats", "hydra.run.dir=run").ok()
    assert result(home / "run")["metrics"]["accuracy"] > 0.9
    example = "--config-dir", ROOT / "examples", "task=circle", "hydra.run.dir=example"
    run(home, "train", *example).ok()
    assert weights(home / "example") == weights(home / "run")

    run(tmp_path, "train", f"resume='{home}/run'", "train.epochs=4").ok()
    run(tmp_path, "evaluate", f"checkpoint='{home}/run'", "hydra.run.dir=scored").ok()
    assert result(home / "run")["step"] == 128
    assert result(tmp_path / "scored")["metrics"] == result(home / "run")["metrics"]
    run(tmp_path, "export", home / "run", "exported").ok()
    assert weights(tmp_path / "exported") == weights(home / "run")


def test_other_groups_and_resolvers_are_found(home):
    (home / "mine" / "model").mkdir()
    (home / "mine" / "model" / "wide.yaml").write_text("_target_: cats.network\nwidth: ${twice:3}")
    (home / "mine" / "resolvers.py").write_text(
        "from omegaconf import OmegaConf\n"
        "OmegaConf.register_new_resolver('twice', lambda number: 2 * number)\n"
    )
    assert "width: 6" in run(home, "train", "model=wide", "--cfg", "job", "--resolve").ok().stdout


def test_the_folder_of_config_dir_comes_before_mine(home):
    run(home, "new", "circle").ok()
    shown = run(home, "train", "--config-dir", ROOT / "examples", "task=circle", "--cfg", "job")
    assert "circle.Circle\n" in shown.ok().stdout


def test_a_file_that_musters_own_would_hide_is_refused(home):
    (home / "mine" / "task" / "cats.yaml").rename(home / "mine" / "task" / "digits.yaml")
    run(home, "train", "task=digits").fails("mine/task/digits.yaml", "Rename")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cats", "taken by mine/cats.py"),
        ("half", "taken by mine/task/half.yaml"),
        ("link", "taken by mine/link.py"),
        ("script", "taken by script.py"),
        ("digits", "Muster's own tasks"),
        ("resolvers", "taken by Muster"),
        *((name, "a Python module") for name in ("random", "torch", "muster", "winreg")),
        *((name, "keyword") for name in ("class", "null", "True")),
        *((name, "identifier") for name in ("my-task", "2d", "../up", "", "a b", "größe", "_x")),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    new.main(["cats"])
    (tmp_path / "mine" / "task" / "half.yaml").write_text("seed: 1")
    (tmp_path / "mine" / "link.py").symlink_to("nowhere")
    (tmp_path / "script.py").touch()
    before = files_in(tmp_path)
    with pytest.raises(InputError, match=cause):
        new.main([name])
    assert files_in(tmp_path) == before


def test_a_failed_write_leaves_no_half(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "task").touch()
    run(tmp_path, "new", "cats").fails("Cannot write mine/task/cats.yaml")
    assert os.listdir(tmp_path / "mine") == ["task"]


@pytest.mark.parametrize("name", ["f", "none", "tensor_dataset", "my_task", "Task_", "photos"])
def test_no_name_clashes_with_the_template(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "photos").mkdir()  # A folder of data takes no name.
    new.main([name])
    run(tmp_path, "train", f"task={name}", "train.max_steps=1").ok()


@pytest.mark.slow
def test_it_passes_the_check(home):
    assert "The promises hold" in run(home, "check", "task=cats").ok().stdout


@pytest.mark.slow
def test_it_loads_in_a_script(home):
    run(home, "train", "task=cats", "hydra.run.dir=run", *local(2)).ok()
    moved = home.rename(home.with_name("moved"))
    script = "import muster; print(muster.load('run')[0].out_features)"
    assert Process(sys.executable, "-c", script, cwd=moved).ok().stdout == "32\n"


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_a_submitted_job_runs_mine_as_it_was(home, cluster):
    submit = "task=cats", "dist=slurm", "dist.nodes=2", "hydra.run.dir=run", "+dist.hold=true"
    run(home, "train", *submit, "dist.wait=false").ok()
    (home / "mine" / "cats.py").write_text("raise ValueError('edited since')")
    job = json.loads((home / "run" / "slurm" / "submitted.json").read_text())["job"]
    Process("scontrol", "release", job).ok()
    wait_until(lambda: result(home / "run").get("status") in ("completed", "failed"))
    assert result(home / "run")["metrics"]["accuracy"] > 0.9
