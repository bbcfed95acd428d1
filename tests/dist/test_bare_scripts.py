"""A script with nothing but muster.dist, under the real launchers."""

import os
import shutil
import sys

import pytest

import support

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys
from muster import dist

for _ in range(2):
    with dist.init(timeout=200) as me:
        places = dist.collect_results([(me.local_rank, me.local_world_size)], me.world_size)
        if me.rank == 1 and sys.argv[1:] and not os.path.exists(sys.argv[1]):
            os.mkdir(sys.argv[1])
            raise ZeroDivisionError("only the first time")
        dist.barrier()
        print(places)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path / "script.py"


def twice(*places):
    return f"{list(places)}\n" * 2


def test_torchrun_with_a_restart(script, tmp_path):
    job = support.Process(*support.torchrun("--max-restarts=1", script, tmp_path / "failed")).ok()
    assert job.stdout == twice((0, 2), (1, 2))
    assert "raised ZeroDivisionError: only the first time" in job.stderr


def test_torchrun_whose_nodes_count_restarts_differently(script):
    """An agent that restarts its ranks because another agent asked does not count that."""
    from torch.distributed import TCPStore

    from muster.dist.monitor import network

    listener = network.listen("127.0.0.1")
    port = listener.getsockname()[1]
    agent = TCPStore("127.0.0.1", port, 1, True, master_listen_fd=listener.detach())
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": agent.port, "WORLD_SIZE": 2}
    env |= {"TORCHELASTIC_USE_AGENT_STORE": True}
    for counts in [(0, 0), (1, 0)]:
        ranks = [
            support.Process(script, env=env | {"RANK": rank, "TORCHELASTIC_RESTART_COUNT": count})
            for rank, count in reversed(list(enumerate(counts)))
        ]
        assert [rank.ok().stdout for rank in ranks] == ["", twice((0, 2), (1, 2))]


def test_mpirun(script):
    support.need(shutil.which("mpirun"), "needs Open MPI")
    options = ["--oversubscribe", "--host", "localhost:2"]
    options += ["--allow-run-as-root"] * (os.geteuid() == 0)
    job = support.Process("mpirun", *options, "-n", 2, sys.executable, script).ok()
    assert job.stdout == twice((0, 2), (1, 2))


@pytest.mark.xdist_group("slurm")
def test_two_steps_of_srun_at_once(script, cluster):
    cyclic = support.Process("srun", "-N2", "-n3", "-m", "cyclic", sys.executable, script)
    block = support.Process("srun", "-N2", "-n2", sys.executable, script)
    assert cyclic.ok().stdout == twice((0, 2), (0, 1), (1, 2))
    assert block.ok().stdout == twice((0, 1), (0, 1))


@pytest.mark.xdist_group("slurm")
def test_an_allocation_without_srun_waits_for_nobody(script, cluster):
    assert support.Process("salloc", "-N2", "-n4", sys.executable, script).ok().stdout == twice(
        (0, 1)
    )


@pytest.mark.xdist_group("slurm")
def test_torchrun_in_one_task_has_one_main_process(script, cluster):
    job = support.Process("srun", "-n1", *support.torchrun(script)).ok()
    assert job.stdout == twice((0, 2), (1, 2))
