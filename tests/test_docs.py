"""The docs' commands run as they are written, and their links and config keys are real."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from muster.runs.folder import flatten
from support import ROOT, Process, need

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_every_config_key_is_explained():
    text = "".join(page.read_text() for page in PAGES)
    for name in ("base", "train", "evaluate", "dist/auto", "dist/local", "dist/slurm"):
        config = yaml.safe_load((ROOT / "conf" / f"{name}.yaml").read_text())
        for key in flatten(config, "dist." if "/" in name else ""):
            if not re.match(r"(dist\.)?(defaults|launcher)|hydra", key):
                assert f"`{key}`" in text, key


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("config", "launchers", "slurm", "sweeps"))],
)
def test_commands(tmp_path, page, request):
    """In a copy of the checkout whose default task is shorter, with this environment as its own."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S)
    commands = [line for block in blocks for line in block.splitlines()]
    # This test runs under make, in an environment that is active.
    commands = [line for line in commands if not line.startswith(("make ", "source "))]
    assert commands
    if any("slurm" in command for command in commands):
        request.getfixturevalue("cluster")
    need(shutil.which("mpirun") or "mpirun" not in str(commands), "needs Open MPI")
    shutil.copytree(
        ROOT,
        tmp_path,
        symlinks=True,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".*", "outputs"),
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
    for command in commands:
        Process("bash", "-c", command, cwd=tmp_path, env=env).ok(600)
