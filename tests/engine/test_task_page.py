"""docs/tasks.md's example and commands, as they stand."""

import re
import shlex
import shutil

import pytest

import support

PAGE = (support.ROOT / "docs" / "tasks.md").read_text()


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.S)[1]


def accuracies(folder):
    results = [support.result(file.parent) for file in folder.rglob("result.json")]
    return [result["metrics"]["accuracy"] for result in results]


@pytest.mark.slow
def test_outside_the_checkout(tmp_path):
    (tmp_path / "mine" / "task").mkdir(parents=True)
    (tmp_path / "mine" / "spirals.py").write_text(block("python"))
    (tmp_path / "mine" / "task" / "spirals.yaml").write_text(block("yaml"))
    for command in block("sh").splitlines():
        support.muster(*shlex.split(command)[1:], cwd=tmp_path).ok()
    assert len(accuracies(tmp_path)) == 3
    assert min(accuracies(tmp_path)) > 0.9


@pytest.mark.slow
def test_inside_the_checkout(tmp_path):
    for name in ("src", "conf", "hydra_plugins"):
        shutil.copytree(support.ROOT / name, tmp_path / name, symlinks=True)
    shutil.copy(support.ROOT / "train.py", tmp_path)
    (tmp_path / "muster").symlink_to("src")
    (tmp_path / "src" / "tasks" / "spirals.py").write_text(block("python"))
    config = block("yaml").replace("_target_: ", "_target_: muster.tasks.")
    (tmp_path / "conf" / "task" / "spirals.yaml").write_text(config)
    support.Process("train.py", "task=spirals", cwd=tmp_path, cold=True).ok()
    (accuracy,) = accuracies(tmp_path / "outputs")
    assert accuracy > 0.9
