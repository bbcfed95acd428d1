"""What people bring along from other Hydra projects."""

import inspect
import json

import pytest
import torch

from muster.app import arguments
from support import ROOT, Process, evaluate, local, ranks, result, train, train_command

NOSY = """
import json, os
from pathlib import Path
from hydra.core.hydra_config import HydraConfig
from muster import dist
from probe import Probe

class Nosy(Probe):
    def download(self):
        hydra = HydraConfig.get()
        seen = [os.environ["MINE"], os.environ["PLACE"], self.text, hydra.runtime.choices.task]
        Path(hydra.runtime.output_dir, f"seen{dist.get_rank()}").write_text(json.dumps(seen))
"""
NOSY_KEYS = (
    "task=probe",
    "task._target_=nosy.Nosy",
    "train.max_steps=1",
    "+hydra.job.env_set.MINE=seed0",
    "+hydra.job.env_set.PLACE=${hydra:runtime.output_dir}/x",
    "task.text=${oc.env:MINE}",
)


def assert_saw(folder, world_size, seed=0):
    for rank in range(world_size):
        seen = json.loads((folder / f"seen{rank}").read_text())
        assert seen == [f"seed{seed}", f"{folder}/x", f"seed{seed}", "probe"]


@pytest.fixture
def nosy(tmp_path):
    (tmp_path / "nosy.py").write_text(NOSY)
    return tmp_path


@pytest.mark.slow
def test_each_job_of_a_sweep_has_its_own_hydra_config_and_variables(nosy):
    seeds = "seed=0,1", "hydra.job.env_set.MINE=seed${seed}"
    train(nosy / "sweep", "-m", *NOSY_KEYS, *seeds, *local(2), cwd=nosy).ok()
    for seed in (0, 1):
        assert_saw(nosy / "sweep" / str(seed), 2, seed)


def test_ranks_of_another_launcher_see_the_folder_that_rank_0_named(nosy):
    for rank in ranks(2, *train_command(None, *NOSY_KEYS), cwd=nosy):
        rank.ok()
    (folder,) = (nosy / "outputs").iterdir()
    assert_saw(folder, 2)


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_so_do_the_ranks_of_a_submitted_job(nosy, cluster):
    train(nosy / "run", *NOSY_KEYS, "dist=slurm", cwd=nosy).ok()
    assert_saw(nosy / "run", 1)


def test_chdir_is_refused_by_name(tmp_path):
    train(tmp_path / "run", "hydra.job.chdir=true").fails("hydra.job.chdir")


@pytest.mark.parametrize(
    ("group", "text"),
    [
        ("experiment", "train: {max_steps: 7}"),
        ("experiment", "\ufeff# @package _global_\ntrain: {max_steps: 7}"),
        ("experiment", "---\n# @package _global_\ndefaults: [{override /optim: sgd}]"),
        ("task", "# Mine.\n# @package _global_\ndefaults: [digits]\ntrain: {max_steps: 7}"),
    ],
)
def test_a_file_whose_header_hydra_misses_is_named(tmp_path, group, text):
    (tmp_path / group).mkdir()
    (tmp_path / group / "mine.yaml").write_text(text)
    run = Process(ROOT / "train.py", "--config-dir", tmp_path, f"{group}=mine", cwd=tmp_path)
    run.fails(f"{group}/mine.yaml", "@package _global_")


def test_only_a_key_that_nothing_reads_gets_a_warning(tmp_path):
    keys = "+trian.batch_size=8", "+paths.home=a", "task.text=${paths.home}", "seed=0,1"
    run = train(tmp_path, "-m", "task=probe", *keys, "dist=slurm", "dist.dry_run=true").ok()
    (warning,) = run.stderr.splitlines()
    assert "key trian. Did you mean train?" in warning


def test_resolvers_have_a_place(tmp_path):
    command = ROOT / "train.py", "--config-dir", tmp_path, "train.batch_size=${minus:3}"
    Process(*command).fails("minus", "resolvers.py")
    (tmp_path / "resolvers.py").write_text(
        "from omegaconf import OmegaConf\nOmegaConf.register_new_resolver('minus', lambda n: -n)"
    )
    Process(*command).fails("train.batch_size is -3")


def test_text_is_converted_only_where_the_signature_asks_for_no_text():
    def model(width: "int | None", name: str, depth=2, bias=True, heads=None, **more): ...

    keys = {"width": "24", "name": "7", "depth": "3", "bias": "false", "heads": "4", "x": ["1.5"]}
    signature = inspect.signature(model)
    converted = arguments.unquote(signature, keys)
    assert converted == keys | {"width": 24, "depth": 3, "bias": False}
    assert arguments.doubtful(signature, converted) == {"heads": "4", "x.0": "1.5"}
    adam = arguments.unquote(inspect.signature(torch.optim.Adam), {"betas": ["0.9", ".5"]})
    assert adam == {"betas": [0.9, 0.5]}


def test_text_that_a_model_cannot_take_is_named(tmp_path):
    train(tmp_path, "task=probe", "model.dropout='0.1'").fails("model.dropout is the text '0.1'")


@pytest.mark.slow
def test_one_command_evaluates_every_checkpoint(alone, tmp_path):
    pattern = f"checkpoint=glob({alone}/checkpoints/*)"
    evaluate(tmp_path, pattern).ok()
    jobs = json.loads((tmp_path / "sweep.json").read_text())["jobs"]
    assert [job["values"]["checkpoint"][-2:] for job in jobs] == ["04", "08", "12"]
    assert result(tmp_path / "2")["metrics"] == pytest.approx(result(alone)["metrics"])


def test_a_glob_that_matches_nothing_says_so(tmp_path):
    evaluate(tmp_path, "-m", "checkpoint=glob(*)").fails("matches nothing", "checkpoints/step_*")
    train(tmp_path, "-m", "seed=glob(*)").fails("no jobs")
