"""A job that is copied from another of its sweep equals the one that is composed in full."""

import pytest

from support import ROOT, Process, train, train_command

COMPARING = """
import sys
from muster import cli
from muster.app import composing, multirun

make_job = composing.Composer.make_job

def both_ways(self, *arguments):
    originals = dict(self.originals)
    self.originals.clear()
    in_full = make_job(self, *arguments)
    is_copied = bool(self.originals.keys() & originals.keys())
    self.originals = originals
    job = make_job(self, *arguments)
    assert repr(job) == repr(in_full)
    print("copied" if is_copied else "composed")
    return job

composing.Composer.make_job = both_ways
multirun.launch_batch = lambda jobs: sys.exit(0)
cli.run("train")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "jobs", "copied"),
    [
        ("seed=0,1,2 optim.lr=0.05,0.1,0.2", 9, 5),  # 0 and 0.05 are defaults
        ("seed=1,2 schedule=constant,linear train.ema=0.5,0.9", 8, 6),
        ("train.clip_grad=1,2", 2, 0),  # They become floats.
        ("seed=1,2 task.pause=${optim.lr}", 2, 1),
        ("optim.lr=0.1,0.2 task.pause=${optim.lr}", 2, 0),
        ("optim.lr=0.1,0.2 +_all=${optim}", 2, 0),
        ("task.fault_rank=1,2 task.slow_rank=${.fault_rank}", 2, 0),
        ("seed=1,2 task.text=${oc.select:seed}", 2, 0),
        ("seed=1,2 task.text=${hydra:job.num}", 2, 0),
        ("seed=1,2 +hydra.job.env_set.SEED=${seed}", 2, 0),
        ("dist=local dist.nproc=1,2", 2, 0),
    ],
)
def test_a_copy_equals_the_job_composed_in_full(tmp_path, overrides, jobs, copied):
    (script := tmp_path / "comparing.py").write_text(COMPARING)
    _, *arguments = train_command(tmp_path / "sweep", "-m", "task=probe", *overrides.split())
    ways = Process(script, *arguments, cwd=ROOT).ok().stdout.split()
    assert (ways.count("composed"), ways.count("copied")) == (jobs - copied, copied)


@pytest.mark.parametrize("swept", ["train.ema=0.5,1.5", "optim.lr=0.1,-0.1"])
def test_a_bad_number_stops_the_sweep_before_any_job_starts(tmp_path, swept):
    train(tmp_path, "-m", "task=probe", swept).fails(swept.partition("=")[0] + " is ")
    assert not (tmp_path / "0").exists()
