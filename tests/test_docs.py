"""The docs' commands run as they are written, and their links and config keys are real."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from muster.app.new import fill_in
from muster.runs.folder import flatten
from support import ROOT, Process, need, result

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TUTORIAL = "docs/tutorial.md"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in headings(target), f"{name}#{anchor}"


def headings(page):
    """Each heading's anchor, as GitHub makes it."""
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_the_readme_shows_the_example():
    assert (ROOT / "examples" / "circle.py").read_text().endswith(blocks("README.md", "python")[0])


def test_the_tutorial_shows_what_muster_new_writes():
    assert blocks(TUTORIAL, "python")[0] in fill_in("new_task.py.in", "circle")


def test_the_code_names_only_pages_that_exist():
    patterns = "src/**/*.py", "conf/**/*.yaml", "tools/*.py", "examples/*.py", "Makefile"
    texts = [file.read_text() for pattern in patterns for file in ROOT.glob(pattern)]
    named = set(re.findall(r"docs/[\w-]+\.md", " ".join(texts)))
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_every_config_key_is_explained():
    text = "".join(page.read_text() for page in PAGES)
    for name in ("base", "train", "evaluate", "dist/auto", "dist/local", "dist/slurm"):
        config = yaml.safe_load((ROOT / "conf" / f"{name}.yaml").read_text())
        for key in flatten(config, "dist." if "/" in name else ""):
            if not re.match(r"(dist\.)?(defaults|launcher)|hydra", key):
                assert f"`{key}`" in text, key


def commands(page):
    """The page's commands. The tests run under make, in an environment that is ready."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [line for line in lines if not line.startswith(("make ", "source ", "pip "))]


@pytest.fixture
def shell(tmp_path):
    """Starts commands in a copy of the checkout, whose default task is shorter."""
    shutil.copytree(
        ROOT,
        tmp_path,
        symlinks=True,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".*", "outputs", "mine"),
    )
    digits = tmp_path / "conf" / "task" / "digits.yaml"
    digits.write_text(re.sub(r"epochs: \d+", "epochs: 1", digits.read_text()))
    env = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": tmp_path,
        "OMPI_ALLOW_RUN_AS_ROOT": 1,
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
        "OMPI_MCA_rmaps_base_oversubscribe": 1,
    }
    return lambda command: Process("bash", "-c", command, cwd=tmp_path, env=env)


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("config", "launching", "sweeps"))],
)
def test_commands(shell, page, request):
    lines = commands(page)
    assert lines
    if any("slurm" in command for command in lines):
        request.getfixturevalue("cluster")
    need(shutil.which("mpirun") or "mpirun" not in str(lines), "needs Open MPI")
    for command in lines:
        # The test cluster's GPUs exist only in its config.
        shell(command.replace("dist.gpus=", "dist.device=cpu dist.gpus=")).ok()


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_the_tutorial(tmp_path, shell, cluster):
    printed = [shell(command).ok().stdout for command in commands(TUTORIAL)]
    assert "Training 162 parameters for 96 steps" in printed[1]

    outputs = tmp_path / "outputs"
    assert result(outputs / "circle")["step"] == 2 * 96
    for name in ("two", "cluster"):
        assert result(outputs / name)["world_size"] == 2
        assert result(outputs / name)["metrics"]["accuracy"] > 0.9
    starts = [result(outputs / "seeds" / str(job))["starts"] for job in range(8)]
    assert [bool(start["slurm_job"]) for (start,) in starts] == 6 * [False] + 2 * [True]
    assert "Best setting: optim.lr=0.01" in "".join(printed)
    assert (outputs / "seeds" / "report.html").exists()


@pytest.mark.slow
def test_a_task_may_move_into_the_package(tmp_path, shell):
    shell("muster new cats").ok()
    (tmp_path / "mine" / "cats.py").rename(tmp_path / "src" / "tasks" / "cats.py")
    config = (tmp_path / "mine" / "task" / "cats.yaml").rename(tmp_path / "conf/task/cats.yaml")
    config.write_text(config.read_text().replace("_target_: ", "_target_: muster.tasks."))
    shell("python train.py task=cats hydra.run.dir=run").ok()
    assert result(tmp_path / "run")["metrics"]["accuracy"] > 0.9
