"""Bad input gets one plain message. An error in a user's own code keeps its traceback."""

import sys

import pytest

from support import ROOT, Process, evaluate, local, muster, result, train


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("train.max_step=3", "no config key train.max_step|train.max_steps?"),
        ("+train.max_step=3", "no config key train.max_step"),
        ("colour=red", "no config key colour"),
        ("dist.nproc=2", "dist.nproc|dist=local"),
        ("+dist.partition=a", "dist.partition|dist=slurm"),
        ("dist.timeout=-1", "dist.timeout is -1|positive"),
        ("dist.timeout=soon", "dist.timeout|soon"),
        ("dist.backend=tcp", "dist.backend|gloo"),
        ("dist.backend=nccl", "nccl needs a CUDA GPU"),
        ("dist=local dist.backend=nccl", "nccl needs a CUDA GPU"),
        ("dist=local dist.nproc=0", "dist.nproc is 0"),
        ("dist=slurm dist.nproc=4 dist.gpus=2", "4 ranks|2 GPU"),
        ("dist=env", "RANK|torchrun"),
        ("dist=mpi", "OMPI_COMM_WORLD_RANK|mpirun"),
        ("dist=cloud", "dist/cloud|slurm"),
        ("train.batch_size=0", "train.batch_size is 0|1 or more"),
        ("train.batch_size=many", "train.batch_size|many"),
        ("optim.lr=-1", "optim.lr is -1"),
        ("optim.lr=fast", "optim.lr is 'fast'"),
        ("task=nothing", "task/nothing|digits"),
        ("resume=/no/such/run", "resume=/no/such/run does not exist"),
        ("logger=null", "~GROUP"),
        ("~dist", "dist.launcher"),
        ("seed=1,2", "-m"),
        ("seed=(", "quotes"),
        ("seed=${nothing}", "seed|nothing"),
        ("model._target_=nowhere.Net", "nowhere.Net|--config-dir"),
        ("model._target_=torch.nn.Nothing", "torch.nn.Nothing"),
        ("task.augment=maybe", "task.augment|maybe"),
        ("+model.depth=3", "depth|model"),
        ("dist=local +task.depth=3", "depth|task"),
    ],
)
def test_one_plain_message(tmp_path, overrides, words):
    run = train(tmp_path / "run", *overrides.split())
    run.fails(*words.split("|"))
    assert run.stderr.count("Error:") == 1


def test_a_missing_checkpoint_makes_no_folder(tmp_path):
    evaluate(tmp_path / "run", f"checkpoint={tmp_path}/gone").fails("gone does not exist")
    assert not (tmp_path / "run").exists()


def test_broken_yaml_names_its_file(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text("_target_: [\n")
    Process(ROOT / "train.py", "--config-dir", tmp_path, "model=mine").fails("mine.yaml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"\xef\xbb\xbf# @package _global_\ntask: {_target_: a.B}", "byte-order mark"),
        (b"---\n# @package _global_\ndefaults: [{override /model: cnn}]", "@package _global_"),
        (b"# caf\xe9\n", "UTF-8"),
    ],
)
def test_a_task_file_that_hydra_misreads(tmp_path, text, words):
    (tmp_path / "task").mkdir()
    (tmp_path / "task" / "mine.yaml").write_bytes(text)
    Process(ROOT / "train.py", "--config-dir", tmp_path, "task=mine").fails(words)


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_bug_keeps_its_traceback_once(tmp_path, world_size):
    fault = "task.fault=raise", f"task.fault_rank={world_size - 1}"
    run = train(tmp_path, "task=probe", *fault, *local(world_size)).wait()
    assert run.code == 1
    assert run.stderr.count("Traceback") == 1
    assert "in misbehave" in run.stderr
    assert "in misbehave" in (tmp_path / "logs" / f"rank{world_size - 1}.log").read_text()
    assert result(tmp_path)["status"] == "failed"
    assert "a bug in the task" in result(tmp_path)["cause"]


def test_a_bug_at_import_keeps_its_traceback(tmp_path):
    (tmp_path / "mine.py").write_text("import a_library_that_is_missing\n")
    run = Process(ROOT / "train.py", "model._target_=mine.Net", cwd=tmp_path).wait()
    assert run.code == 1
    assert 'mine.py", line 1' in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    ["--help", "--cfg job", "train.batch_size=0", "no.such=1", "dist=slurm dist.dry_run=true"],
)
def test_torch_is_not_imported(tmp_path, arguments):
    command = sys.executable, "-X", "importtime", ROOT / "train.py", *arguments.split()
    run = Process(*command, cwd=tmp_path).wait()
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "hydra" in imported
    assert "torch" not in imported
    assert "Traceback" not in run.stderr
    assert not list(tmp_path.iterdir())


def test_an_unknown_command_shows_the_usage():
    muster("tarin").fails("usage: muster", "train")
