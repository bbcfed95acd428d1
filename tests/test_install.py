"""Muster works where it is installed, far from the checkout."""

import shutil
import site
import sqlite3
import subprocess
import sys
import tomllib
import venv
from contextlib import closing

import pytest

from support import ROOT, Process, need, result, train


def test_the_package_list_is_whole():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {file.parent.relative_to(ROOT / "src") for file in ROOT.glob("src/**/*.py")}
    found = {".".join(["muster", *folder.parts]) for folder in folders}
    assert set(listed) == found | {"muster.conf", "hydra_plugins.muster_launcher"}


@pytest.fixture
def source(tmp_path):
    """A git repository of the files as they are now."""
    need(shutil.which("git") and (ROOT / ".git").exists(), "needs git and a checkout")
    folder = tmp_path / "source"
    listed = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT)
    for name in filter(None, listed.decode().split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        Process("git", *command, cwd=folder).ok()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed(tmp_path, source, way):
    target = f"git+file://{source}"
    if way == "wheel":  # It is built from the sdist, which tests that too.
        Process(sys.executable, "-m", "build", "--outdir", tmp_path / "built", source).ok()
        (target,) = (tmp_path / "built").glob("*.whl")
    # The new environment borrows this one's libraries, but not its .pth files, so not its Muster.
    env, work = tmp_path / "env", tmp_path / "work"
    venv.create(env)
    install = "install", "--no-deps", "--quiet", target
    pip = sys.executable, "-m", "pip", "--python", env / "bin" / "python"
    Process(*pip, *install, cwd=tmp_path, env={"PYTHONPATH": ""}).ok()
    (packages,) = env.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(source)
    work.mkdir()

    def muster(*arguments):
        return Process(env / "bin" / "muster", *arguments, cwd=work, env={"PYTHONPATH": ""}).ok()

    muster("new", "cats")
    muster(
        "train",
        "-m",
        "task=cats",
        "dist=local",
        "train.max_steps=5",
        "seed=0,1",
        "hydra.sweep.dir=sweep",
    )
    muster("evaluate", "checkpoint=sweep/1", "hydra.run.dir=eval")
    assert result(work / "eval")["metrics"] == result(work / "sweep" / "1")["metrics"]
    assert "2 completed" in muster("status", "sweep").stdout
    muster("report", "sweep")
    assert (work / "sweep" / "report.html").exists()
    script = muster("train", "dist=slurm", "dist.dry_run=true").stdout
    assert f"{env}/bin/python" in script


@pytest.mark.slow
def test_the_optuna_extra_can_store_its_study(tmp_path):
    database = tmp_path / "study.db"
    study = f"hydra.sweeper.storage=sqlite:///{database}", "hydra.sweeper.study_name=digits"
    search = "-m", "experiment=digits_search", "hydra.sweeper.n_trials=2", "train.max_steps=2"
    train(tmp_path / "sweep", *search, *study).ok()
    with closing(sqlite3.connect(database)) as stored:
        assert stored.execute("select state from trials").fetchall() == 2 * [("COMPLETE",)]
