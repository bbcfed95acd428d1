"""What `init` sets up in a process, and that `shutdown` takes it down again."""

import builtins
import dataclasses
import io
import logging
import os
import pickle
import shutil
import socket
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as td

import support
from dist import bodies
from muster import dist


def patched_things():
    return builtins.print, logging.getLogRecordFactory(), sys.excepthook, dict(os.environ)


def again_and_again():
    before, open_files = patched_things(), []
    for turn in range(6):
        with dist.init() as context:
            assert dist.reduce_dict({"turn": turn}) == {"turn": turn}
            time.sleep(0.1 * (context.rank == turn % 3))
        assert not dist.is_distributed() and patched_things() == before
        support.wait_until(lambda: threading.active_count() == 1, 20)
        open_files.append(psutil.Process().num_fds())
    assert open_files[-1] <= open_files[0] + 2  # Peers may be knocking at the store or leaving it.
    dist.init()
    td.destroy_process_group()
    dist.init()
    dist.barrier()
    dist.shutdown()
    dist.shutdown()


def test_init_and_shutdown_repeat():
    assert [rank.output for rank in bodies.run(3, again_and_again)] == [""] * 3


def only_join():
    dist.init()


def test_a_script_may_end_right_after_init():
    assert [rank.output for rank in bodies.run(6, only_join)] == [""] * 6


def outlive_rank_zero():
    with dist.init(timeout=30) as context:
        time.sleep(context.rank)


def test_rank_zero_may_finish_first():
    assert [rank.output for rank in bodies.run(2, outlive_rank_zero)] == [""] * 2


def get_a_stray_visitor():
    with dist.init():
        if dist.is_main_process():
            (hub,) = (thread for thread in threading.enumerate() if hasattr(thread, "listener"))
            with socket.create_connection(hub.listener.getsockname()) as visitor:
                visitor.sendall(b"GET / HTTP/1.0\r\n\r\n")
                assert visitor.recv(1) == b""
        dist.barrier()


def test_a_health_check_does_not_disturb_the_roll_call():
    assert [rank.output for rank in bodies.run(2, get_a_stray_visitor)] == [""] * 2


def describe_context():
    with dist.init() as context:
        assert dataclasses.astuple(context) == (0, 1, 0, 1, torch.device("cpu"))
        assert not dist.is_distributed()
        with pytest.raises(dataclasses.FrozenInstanceError):
            context.rank = 1
        with pytest.raises(dist.DistError, match="Call shutdown"):
            dist.init()


def test_alone_there_is_no_group():
    bodies.alone(describe_context).ok()


def check_timeout():
    with dist.init(timeout=4800):
        backend = dist.get_default_group()._get_backend(torch.device("cpu"))
        assert td.get_backend() == "gloo"
        assert 4800 <= backend.options._timeout.total_seconds() < 4900
    with dist.init(timeout=float("inf")):
        dist.barrier()


def test_the_timeout_is_in_seconds_and_the_cpu_gets_gloo():
    bodies.run(2, check_timeout)


def refuse_bad_arguments():
    before = patched_things()
    for options, words in [
        ({"timeout": -1}, "positive number of seconds"),
        ({"timeout": float("nan")}, "positive number of seconds"),
        ({"timeout": "60"}, "positive number of seconds"),
        ({"backend": "nccl"}, "needs a CUDA GPU"),
        ({"backend": "tcp"}, "tcp is unknown"),
        ({}, "cannot listen on port .*in use. Set MASTER_PORT"),
    ]:
        with pytest.raises(dist.DistError, match=words):
            dist.init(**options)
        assert patched_things() == before
    dist.init("single")


def test_a_refused_init_leaves_nothing_behind():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        bodies.run(1, refuse_bad_arguments, env={"MASTER_PORT": taken.getsockname()[1]})


def talk(print_all):
    dist.init(print_all=print_all)
    dist.printing.set_printing(print_all or dist.is_main_process())
    print("plain")
    print("stdout", file=sys.stdout)
    print("forced", "twice", sep="-", force=True)
    print("stderr", file=sys.stderr)
    print("file", file=(file := io.StringIO()))
    assert file.getvalue() == "file\n"
    assert pickle.loads(pickle.dumps(print)) is print
    logging.getLogger("library").info("unheard")
    logging.getLogger("library").warning("%d%% full", 90)
    dist.shutdown()
    print("after")
    logging.getLogger("library").warning("after")


@pytest.mark.parametrize("print_all", [False, True])
def test_who_is_heard(print_all):
    for rank, process in enumerate(bodies.run(2, talk, print_all)):
        heard = "plain\nstdout\n" if print_all or rank == 0 else ""
        assert process.stdout == f"{heard}forced-twice\nafter\n"
        assert process.stderr == f"stderr\n[rank {rank}] 90% full\nafter\n"


def wrap_the_wrappers():
    dist.init()
    inner_print, inner_factory = print, logging.getLogRecordFactory()
    builtins.print = lambda *values, **options: inner_print("theirs", *values, **options)
    logging.setLogRecordFactory(lambda *args, **options: inner_factory(*args, **options))
    dist.shutdown()
    print("between")
    with dist.init():
        print("within")
        logging.warning("once")


def test_a_librarys_own_patches_survive():
    second = bodies.run(2, wrap_the_wrappers)[1]
    assert (second.stdout, second.stderr) == ("theirs between\n", "WARNING:root:[rank 1] once\n")


def compile_with_numba(imported):
    def compile_and_print(number):
        import numba

        numba.njit(lambda: print(number))()

    if imported == "before":
        compile_and_print(0)
    with dist.init():
        compile_and_print(1)
    compile_and_print(2)


@pytest.mark.slow
@pytest.mark.parametrize("imported", ["before", "after"])
def test_numba_knows_print(imported):
    assert bodies.alone(compile_with_numba, imported).ok().stdout.endswith("1\n2\n")


LIFTED = """
import sys
sys.modules["muster"] = sys.modules["numpy"] = None
import torch
from project.utils import dist

with dist.init() as context:
    results = dist.collect_results([torch.full((10_000,), context.rank)], 2)
    mean = dist.reduce_dict({"rank": context.rank})
    dist.save_on_main(results, "results.pt")
    print(results and [int(result[0]) for result in results], mean)
"""


def test_the_folder_works_in_another_project(tmp_path):
    shutil.copytree(support.ROOT / "src" / "dist", tmp_path / "project" / "utils" / "dist")
    (tmp_path / "main.py").write_text(LIFTED)
    ranks = support.ranks(2, tmp_path / "main.py", cwd=tmp_path, env={"PYTHONPATH": tmp_path})
    assert [rank.ok().stdout for rank in ranks] == ["[0, 1] {'rank': 0.5}\n", ""]
