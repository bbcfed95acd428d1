"""The script behind `make test-gpu`, on a Python that lacks things, with the simulated device."""

import sys
import time
import zipfile

import pytest
from gpu import cards, run

import support

TEST_TOOLS = "pytest", "xdist", "hypothesis", "psutil"


def start(folder, *arguments, without=TEST_TOOLS):
    """Python takes a module that is None in `sys.modules` for one that is not installed."""
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({without!r}))\n"
    )
    command = sys.executable, cards.HERE / "run.py", "--out", folder / "out", *arguments
    command += "--wheels", folder
    return support.Process(*command, env={"PYTHONPATH": folder}, cwd=folder)


@pytest.mark.slow
def test_with_no_gpu_it_says_so(tmp_path):
    start(tmp_path).fails("needs a CUDA GPU", "--simulated")


@pytest.mark.slow
def test_with_no_test_tools_it_goes_on_after_a_failure_and_leaves_a_record(tmp_path):
    # The simulated device has no kernels to show.
    done = start(tmp_path, "--simulated", "step_of_a", "shows_kernels", "ranks_join").wait(400)
    assert done.code == 1, done.output
    (record,) = tmp_path.glob("out/*/record.txt")
    for words in ("On the simulated device", "Passed: 2 of 3", "in a bare loop", "FAILED the_prof"):
        assert words in done.stdout and words in record.read_text(), done.output
    assert "Traceback" in record.read_text()


@pytest.mark.slow
def test_without_hydra_it_runs_what_it_can_and_names_the_remedy(tmp_path):
    without = *TEST_TOOLS, "hydra", "omegaconf"
    done = start(tmp_path, "--simulated", "default_command", "ranks_join", without=without).wait()
    assert done.code == 1, done.output
    assert "Passed: 1 of 2" in done.stdout, done.output
    first_line = done.stdout.partition("\n")[0]
    assert "lacks hydra-core" in first_line and "make wheels" in first_line


def test_only_the_wheels_that_are_lacking_are_lent(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTHONPATH", "")
    for name in ("numpy", "lent_package"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    run.unpack(tmp_path, tmp_path / "packages")
    assert [file.name for file in (tmp_path / "packages").iterdir()] == ["lent_package.py"]
    assert not run.lacking(["lent_package"])


def test_each_check_is_listed_once_and_the_telling_ones_first():
    names = [check.name for check in run.all_checks()]
    assert sorted(names) == sorted(check.name for check in cards.CHECKS)
    assert names[0].startswith("the_default_command") and names[1].startswith("ranks_join")


def test_a_check_that_hangs_is_ended_with_its_processes(tmp_path):
    started = []

    def hang(machine, folder):
        started.append(support.Process("sleep", "600"))
        started[0].wait()

    outcome = run.attempt(hang, None, tmp_path / "hangs", time.time() + 600, seconds=2)
    assert outcome == ("failed", "took over 2 s") and started[0].code == -9
    assert run.attempt(hang, None, tmp_path / "late", time.time(), 2) == ("out of time", None)
