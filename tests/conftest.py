import functools
import os
import shutil
import signal
import subprocess
import tempfile

import pytest
from hypothesis import settings

import support

pytest.register_assert_rewrite("engine.toys", "gpu.cards", "gpu.loops", "gpu.ranks", "gpu.shipped")

# A stray SLURM command must reach neither the site's cluster nor, in search of one, DNS.
os.environ["SLURM_CONF"] = os.devnull

# The tests' ranks outnumber a machine's GPUs. `make test-gpu` is what uses those.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

# Several tests run at once, and threads that wait for a core would slow all of them down.
os.environ["OMP_NUM_THREADS"] = "1"

# Indexes and tokens stay out of the user's own cache.
cache = tempfile.TemporaryDirectory(prefix="muster-cache")
os.environ["MUSTER_CACHE"] = cache.name

# A shell ignores Ctrl-C in what it runs in the background, and nohup ignores a hang-up. Children
# would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def leave_no_process():
    earlier = len(support.started)
    yield
    for process in support.started[earlier:]:
        process.kill()
    del support.started[earlier:]


@pytest.fixture(scope="session")
def slurm_daemons():
    installed = shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin")
    support.need(installed and os.geteuid() == 0, "needs root, and SLURM's daemons installed")
    script, folder = support.ROOT / "tests" / "slurm-cluster", tempfile.mkdtemp(prefix="slurm")
    subprocess.run([script, "up", folder, "2"], check=True)
    yield folder
    subprocess.run([script, "down", folder], check=True)
    shutil.rmtree(folder)


@pytest.fixture
def cluster(slurm_daemons, monkeypatch):
    """A real SLURM of two nodes, which SLURM's commands now talk to. Gives its folder."""
    monkeypatch.setenv("SLURM_CONF", f"{slurm_daemons}/slurm.conf")
    yield slurm_daemons
    subprocess.run(["scancel", "--quiet", "--me"], check=True)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The folder of a finished toy run, made once for all tests that ask for it. Only read it."""
    from engine import toys

    @functools.cache
    def run(ranks, *overrides):
        folder = tmp_path_factory.mktemp("unbroken")
        toys.train(folder, ranks, *overrides).ok()
        return folder

    return run


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    """An unbroken run of the probe task in one process. Tests only read it."""
    folder = tmp_path_factory.mktemp("alone")
    support.train(folder, "task=probe", "dist=single").ok()
    return folder


@pytest.fixture
def hold(tmp_path):
    """While this file exists, the probe's steps are slow."""
    (tmp_path / "hold").touch()
    return tmp_path / "hold"
