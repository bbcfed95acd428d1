"""The batch script and the snapshot, with no cluster."""

import subprocess
import sys

import pytest

from muster.launch import snapshot
from muster.launch.script import seconds
from muster.runs.files import RunError
from support import train


def directives(folder, *overrides):
    script = train(folder, "dist.dry_run=true", *overrides).ok().stdout
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    return [line[8:] for line in script.splitlines() if line.startswith("#SBATCH")], script


def test_a_sites_settings(tmp_path):
    more = (
        "dist.nodes=2",
        "+dist.mem_per_gpu=8G",
        "+dist.exclusive=true",
        "+dist.srun.cpu_bind=none",
    )
    found, script = directives(tmp_path / "run", "dist=example_site", *more)
    expected = """--nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --time=12:00:00
        --partition=gpu --account=my-lab --mem=200G --constraint=a100 --mem-per-gpu=8G --exclusive
        --requeue --open-mode=append --signal=USR1@120"""
    assert set(expected.split()) <= set(found)
    assert "\nmodule load cuda\n" in script
    assert "--kill-on-bad-exit=1 --ntasks-per-node=4 --cpus-per-task=8 --cpu-bind=none" in script
    assert not (tmp_path / "run").exists()


def test_a_sweep_is_one_array(tmp_path):
    found, _ = directives(
        tmp_path, "-m", "dist=slurm", "optim=glob(*)", "seed=range(2)", "dist.parallel=2"
    )
    assert "--array=0,1,2,3%2" in found


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("dist.time=43200", "quotes"),  # what YAML makes of 12:00:00
        ("+dist.output=x.log", "--output"),
        ("dist.account='a\n#SBATCH --nodes=9'", "one line"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, override, words):
    train(tmp_path, "dist=slurm", "dist.dry_run=true", override).fails(words)


def test_without_slurm(tmp_path):
    train(tmp_path / "run", "dist=slurm", env={"PATH": tmp_path}).fails("sbatch", "dist=local")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("limit", "expected"),
    {
        "2": 120,
        "2:03": 123,
        "1:02:03": 3723,
        "1-2": 93600,
        "1-0:2": 86520,
        "infinite": None,
    }.items(),
)
def test_time_limits(limit, expected):
    assert seconds(limit) == expected


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    names = """task.py conf.yaml labels.csv lib/deep/model.py pkg/__init__.py pkg/vocab.txt
        data/train/0.jpg env/pyvenv.cfg env/bin/activate_this.py .git/hook.py outputs/a/x.py
        runs/a/result.json runs/a/x.py"""
    for name in names.split():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(name)
    (tmp_path / "project" / "lib" / "loop").symlink_to("..")
    return tmp_path / "project"


def take(project, modules=(), exclude=(), limit_mb=100):
    code = project / "runs" / "new" / "slurm" / "code"
    snapshot.take(code, [str(project)], modules, list(exclude), limit_mb)
    return code


def test_code_is_copied_and_data_is_not(project):
    code = take(project)
    found = {str(path.relative_to(code / "path0")): path for path in (code / "path0").rglob("*")}
    copied = {name for name, path in found.items() if path.is_file() and not path.is_symlink()}
    assert copied == {
        "task.py",
        "conf.yaml",
        "lib/deep/model.py",
        "pkg/__init__.py",
        "pkg/vocab.txt",
    }
    assert {name for name, path in found.items() if path.is_symlink()} == {"labels.csv", "data"}
    assert not any(path.is_symlink() for path in (code / "muster").rglob("*"))
    assert (code / "muster" / "tasks" / "digits.csv.gz").is_file()


def test_a_target_under_development_elsewhere_is_copied(project, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "my_models.py").touch()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "elsewhere")])
    code = take(project, ["my_models", "torch", "collections", "task"])
    assert {path.name for path in code.iterdir()} == {"muster", "my_models.py", "path0"}


def test_a_large_snapshot_is_refused(project):
    (project / "lib" / "table.py").write_bytes(bytes(3_000_000))
    with pytest.raises(RunError, match=r"dist\.snapshot_mb is 2.*table\.py"):
        take(project, limit_mb=2)
    assert not (take(project, exclude=["lib/table.py"], limit_mb=2) / "path0/lib/table.py").exists()
