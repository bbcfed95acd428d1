"""Nodes with a network, a host name and a disk of their own, in namespaces."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import support
from dist import bodies
from dist.faults import HOST, assert_survivors_fail, named
from muster import dist

pytestmark = pytest.mark.slow
TIMEOUT = 10
NAMES, ADDRESSES = (HOST, "second"), ("10.77.0.1", "10.77.0.2")


class Node:
    """As on Debian, its own name resolves to a loopback address, which its peers cannot use."""

    def __init__(self, number, folder):
        self.name, self.address, self.disk = NAMES[number], ADDRESSES[number], folder / "disk"
        self.pid = support.Process("unshare", "--net", "--mount", "--uts", "sleep", "3600").pid
        support.wait_until(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "sleep\n")
        self.enter = "nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--wd=."
        names = {"127.0.0.1": "localhost", "127.0.1.1": self.name, self.address: "self"}
        names[ADDRESSES[1 - number]] = NAMES[1 - number]
        hosts = folder / f"hosts{number}"  # torch looks its peers up, by their IPv6 form too.
        hosts.write_text("".join(f"{a} {name}\n::ffff:{a} {name}\n" for a, name in names.items()))
        self.disk.mkdir(exist_ok=True)
        self.run("hostname", self.name)
        self.run("mount", "--bind", hosts, "/etc/hosts")
        self.run("mount", "-t", "tmpfs", "disk", self.disk)
        self.run("ip", "link", "set", "lo", "up")

    def run(self, *command):
        words = [str(word) for word in (*self.enter, *command)]
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout

    def start(self, rank, *command, **more):
        env = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": rank}
        env |= {"MASTER_ADDR": HOST, "MASTER_PORT": 29500}
        return support.Process(*self.enter, sys.executable, *command, env=bodies.ENV | env | more)

    def sees(self, path):
        return Path(f"/proc/{self.pid}/root{path}")


@pytest.fixture
def nodes(tmp_path):
    possible = shutil.which("ip") and not subprocess.run(["unshare", "-nmu", "true"]).returncode
    support.need(possible, "needs root, iproute2 and namespaces")
    a, b = Node(0, tmp_path), Node(1, tmp_path)
    a.run("ip", "link", "add", "cable", "type", "veth", "peer", "cable", "netns", b.pid)
    for node in (a, b):
        node.run("ip", "address", "add", f"{node.address}/24", "dev", "cable")
        node.run("ip", "link", "set", "cable", "up")
    return a, b


def on(nodes, *command):
    return [node.start(rank, *command) for rank, node in enumerate(nodes)]


def plug(node, state):
    node.run("ip", "link", "set", "cable", state)


def go_round(stop):
    with dist.init(timeout=TIMEOUT):
        while not dist.broadcast_object(Path(stop).exists()):
            print(dist.collect_results([dist.get_rank()], 2), flush=True)
            time.sleep(0.05)


def assert_both_sides_name_the_other(ranks, stamp):
    assert_survivors_fail(ranks, 1, stamp, TIMEOUT + 10, named(1, ranks[1], NAMES[1]), "cut off")
    assert_survivors_fail(ranks, 0, stamp, TIMEOUT + 10, named(0, ranks[0]), "cut off")


def test_a_link_that_flickers_and_then_is_cut(nodes, tmp_path):
    ranks = on(nodes, *bodies.command(go_round, tmp_path / "stop"))
    support.wait_until(lambda: "[0, 1]" in ranks[0].stdout or ranks[0].code)
    plug(nodes[1], "down")
    time.sleep(1.5)
    before = ranks[0].stdout
    plug(nodes[1], "up")
    support.wait_until(lambda: len(ranks[0].stdout) > len(before) + 50 or ranks[0].code)
    assert [rank.stderr for rank in ranks] == ["", ""]

    (tmp_path / "stamp").touch()
    plug(nodes[1], "down")
    assert_both_sides_name_the_other(ranks, tmp_path / "stamp")


def test_a_host_that_is_lost_in_long_work_is_not_awaited_for_ever(nodes, tmp_path):
    task = "task=toy", "task._target_=troubled.Troubled", f"dist.timeout={TIMEOUT}"
    command = support.evaluate_command(tmp_path / "run", *task)
    env = {"TROUBLES": "score 0 0 stick", "STAMPS": tmp_path}
    ranks = [node.start(rank, *command, **env) for rank, node in enumerate(nodes)]
    support.wait_until(lambda: (tmp_path / "score-0-0-stick").exists() or ranks[0].code)
    (tmp_path / "stamp").touch()
    plug(nodes[1], "down")
    assert_survivors_fail(ranks, 0, tmp_path / "stamp", TIMEOUT + 15, named(0, ranks[0]), "host")


def test_with_no_shared_disk_a_run_is_cut_resumed_and_evaluated(nodes, tmp_path):
    run, scores, hold = nodes[0].disk / "run", nodes[0].disk / "scores", tmp_path / "hold"
    task = "task=probe", f"task.hold_while={hold}", "train.max_steps=60", "train.ema=0.5"
    support.train(tmp_path / "unbroken", *task).ok()

    hold.touch()
    ranks = on(nodes, *support.train_command(run, *task, f"dist.timeout={TIMEOUT}"))
    rows = nodes[0].sees(run / "metrics.jsonl")
    support.wait_until(lambda: len(support.lines(rows)) > 6 or ranks[0].code)
    (tmp_path / "stamp").touch()
    plug(nodes[1], "down")
    assert_both_sides_name_the_other(ranks, tmp_path / "stamp")
    assert ", last step " in ranks[0].stderr and ", last step " in ranks[1].stderr

    hold.unlink()
    plug(nodes[1], "up")
    ranks = on(nodes, *support.train_command(None, f"resume={run}", "dist.timeout=100"))
    assert "Continuing from step" in [rank.ok().stdout for rank in reversed(ranks)][1]
    assert support.weights(nodes[0].sees(run)) == support.weights(tmp_path / "unbroken")

    for rank in reversed(on(nodes, *support.evaluate_command(scores, f"checkpoint={run}"))):
        rank.ok()
    metrics = support.result(nodes[0].sees(scores))["metrics"]
    assert metrics == support.result(tmp_path / "unbroken")["metrics"]
    assert not nodes[1].sees(run / "checkpoints").exists()


def test_ranks_of_one_machine_listen_on_loopback_whatever_its_address(nodes, tmp_path):
    node, command = nodes[0], bodies.command(go_round, tmp_path / "stop")
    env = {"MASTER_ADDR": node.address, "LOCAL_WORLD_SIZE": 2}
    ranks = [node.start(rank, *command, **env) for rank in range(2)]
    support.wait_until(lambda: "[0, 1]" in ranks[0].stdout or ranks[0].code)
    listening = [line.split()[3] for line in node.run("ss", "-Hltn").splitlines()]
    assert len(listening) >= 4 and all(one.startswith("127.0.0.1:") for one in listening)
    (tmp_path / "stop").touch()
    assert [rank.ok().stderr for rank in ranks] == ["", ""]
