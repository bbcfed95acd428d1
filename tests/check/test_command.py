"""`muster check` as a user runs it."""

import signal
from pathlib import Path

import pytest
from coco.made import instances, paint, tiny_captioner, tiny_detector, write

from support import ROOT, muster, wait_until

POINTS = "--config-dir", Path(__file__).parent, "task=points"
slow = pytest.mark.slow


@pytest.fixture
def check(tmp_path_factory):
    """Starts the command. Its working folder and its TMPDIR must be empty again at the end."""
    folder = tmp_path_factory.mktemp("c")  # short, since a socket's path will lie in it

    def start(*arguments):
        return muster("check", *arguments, cwd=folder, env={"TMPDIR": folder})

    start.folder = folder
    yield start
    assert not list(folder.iterdir())


@slow
def test_the_default_task_passes_whatever_the_launcher_loggers_and_folder(check):
    done = check("dist=slurm", "logger=wandb", "hydra.run.dir=run", "train.max_steps=9999").ok()
    assert sum(line.startswith("ok") for line in done.stdout.splitlines()) == 10
    assert "The promises hold" in done.stdout


@slow
def test_a_fault_gives_status_1_with_its_place_and_remedy(check):
    done = check(*POINTS, "task._target_=faults.Counter").wait()
    assert done.code == 1
    assert done.stdout.count("FAILED") == 1
    assert "The saved state lacks task.steps" in done.stdout
    assert "state_dict()" in done.stdout


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("train.batch_sise=3", "Did you mean train.batch_size?"),
        ("-m", "Leave out -m"),
        pytest.param("+task.fold=9", "task.fold is 9", marks=slow),
    ],
)
def test_bad_input_gives_status_2(check, argument, words):
    assert check(argument).fails(words).code == 2


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_folder_and_no_process(check, number):
    process = check(*POINTS, "task._target_=faults.Slow")
    wait_until(lambda: list(check.folder.glob("*/first/result.json")))
    process.signal(number)
    assert process.wait().code == 128 + number
    assert "Traceback" not in process.output
    assert not process.family()


@slow
@pytest.mark.parametrize("name", ["gan", "dino", "muon"])
def test_the_examples_pass(check, name):
    check("--config-dir", ROOT / "examples", f"task={name}").ok()


@slow
@pytest.mark.parametrize("name", ["detection", "region_caption"])
def test_the_coco_tasks_pass(check, tmp_path, name):
    file = instances()
    data = [
        f"data.annotations={write(tmp_path / 'truth.json', file)}",
        f"data.train_annotations={tmp_path / 'truth.json'}",
        f"data.images={paint(file, tmp_path / 'images')}",
    ]
    if name == "detection":
        model = [f"model.name={tiny_detector(tmp_path / 'detector', ['blue', 'red'])}"]
    else:
        encoder, decoder = tiny_captioner(tmp_path)
        model = [f"model.encoder={encoder}", f"model.decoder={decoder}", "task.meteor=false"]
    done = check(f"task={name}", *data, *model, "train.max_steps=2").ok()
    assert "on its training data on purpose" in done.stdout
