"""The batch script and the snapshot, with no cluster."""

import subprocess
import sys

import pytest
import yaml

from muster.dist import DistError, Identity
from muster.launch import DistConfig, Job, advice, allocation, sbatch, snapshot, srun
from muster.launch.follow import read_end
from muster.launch.script import seconds
from muster.runs.files import RunError
from support import evaluate, train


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


def test_the_example_site_heals_its_runs(tmp_path, alone):
    config = yaml.safe_load(train(None, "dist=example_site", "--cfg=job").ok().stdout)
    assert config["dist"]["retries"] == 3
    assert config["train"]["checkpoint_minutes"] == 30
    run = evaluate(tmp_path, f"checkpoint={alone}", "dist=example_site", "dist.dry_run=true").ok()
    assert not run.stderr


def config(**keys):
    return DistConfig("slurm", 1, False, "auto", **keys)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"gres": "gpu:8"}, 8),
        ({"gres": "gpu"}, 1),
        ({"gres": "gpu:a100:4,lscratch:100"}, 4),
        ({"gres": ["gres/gpu:a100:2", "gpu:v100:1"]}, 3),
        ({"gres": "gpumem:10G"}, None),
        ({"gpus_per_node": "h100:4"}, 4),
        ({"gres": "gpu:8", "ntasks_per_node": 2}, None),
    ],
)
def test_each_gpu_gets_a_rank_however_it_is_asked_for(options, ranks):
    assert config(sbatch=options).ranks_a_node == ranks


def test_gpus_that_are_asked_for_twice_must_agree():
    with pytest.raises(DistError, match="Ask once"):
        config(gpus="4", sbatch={"gres": "gpu:8"})


@pytest.mark.parametrize(("lost", "nodes"), [(0, 4), (1, 3)])
def test_the_nodes_that_are_left_keep_their_ranks(lost, nodes):
    environ = {"SLURM_JOB_NUM_NODES": "4", "SLURM_NTASKS": "8"}
    shape = allocation.shape(config(), environ, lost)
    assert (shape["nodes"], shape["ntasks"]) == (nodes, 2 * nodes)


def test_a_job_submitted_from_another_inherits_none_of_it():
    kept = {"SLURM_CONF": "a", "SBATCH_QOS": "b", "HOME": "c"}
    outer = {"SLURM_JOB_ID": "7", "SLURM_MEM_PER_CPU": "1", "CUDA_VISIBLE_DEVICES": "0"}
    assert sbatch.environment("#SBATCH --nodes=1", kept | outer) == kept


def warnings_in_a_step(cpus, **keys):
    job = Job("a:b", {}, config(**keys), "run", {}, [])
    environ = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_CPUS_ON_NODE": str(cpus)}
    return " ".join(advice.on_step(job, Identity(0, 4, 0, 4, launcher="slurm"), environ))


def test_warnings_about_a_step():
    assert not warnings_in_a_step(cpus=8)
    assert "dist.cpus" in warnings_in_a_step(cpus=4)
    assert "without srun" in warnings_in_a_step(cpus=8, retries=1)


OOM = "error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed."


@pytest.mark.parametrize("own", ["slurmstepd: ", "slurmstepd-n1: ", "[2025-06-01T12:00:00.123] "])
def test_slurms_own_lines_do_not_hide_the_cause(own):
    """The last form is that of recent versions."""
    log = f"No module named torch\n{own}error: *** STEP 7.0 ON n1 CANCELLED AT 12:00 ***\n"
    assert read_end(log, "7") == ("failed", "SLURM job 7 ended: No module named torch")
    assert read_end(log.replace("STEP", "JOB"), "7")[0] == "interrupted"
    assert "out of memory. Raise dist.mem" in read_end(f"step 3\n{own}{OOM}\n", "7")[1]


def test_a_rank_that_was_killed_for_its_memory_is_named():
    said = f"slurmstepd: {OOM}\nsrun: error: n2: task 9: Out Of Memory\n"
    assert srun.memory_kill(said).startswith("rank 9 on n2 ran out of memory")
    assert srun.memory_kill("torch.OutOfMemoryError: CUDA out of memory") is None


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


def test_a_snapshot_is_no_more_open_than_the_code(project):
    (project / "lib").chmod(0o750)
    project.chmod(0o700)
    code = take(project)
    assert code.stat().st_mode & 0o777 == 0o700
    assert (code / "path0" / "lib").stat().st_mode & 0o027 == 0
