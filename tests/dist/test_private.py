"""Each private name of torch's still does what src/dist needs, and is used in one module only."""

import pickle
import re

import pytest
import torch
import torch.distributed as td

from dist import bodies
from muster import dist
from muster.dist import torch_private
from muster.dist.group import side_group
from support import ROOT


def use_every_name():
    with dist.init():
        group = dist.get_default_group()
        issued = torch_private.collective_counter(group)
        before = issued()
        td.all_reduce(torch.zeros(1))
        assert issued() == before + 1
        with torch_private.refusing_collectives(KeyError()), pytest.raises(KeyError):
            td.all_reduce(torch.zeros(1))
        assert issued() == before + 1
        assert pickle.loads(torch_private.flight_recorder("gloo")())["entries"]
        assert torch_private.is_live_group(group)
        assert not torch_private.is_live_group(None)
        if dist.is_main_process():
            transfer = side_group().recv_anysource([torch.zeros(1)], 9)
            transfer.wait()
            assert torch_private.source_rank(transfer) == 1
        else:
            side_group().send([torch.zeros(1)], 0, 9).wait()
        dist.barrier()


def test_the_names_work():
    assert [rank.output for rank in bodies.run(2, use_every_name)] == [""] * 2


def test_the_names_for_nccl_exist():
    assert callable(td.distributed_c10d._abort_process_group)
    assert not td.is_nccl_available() or callable(torch_private.flight_recorder("nccl"))


def test_no_other_module_has_one():
    private = re.compile(r"\b(torch|td|c10d)(\.\w+)*\._[A-Za-z]|\)\._(?!replace)[a-z]")
    files = [file for file in ROOT.glob("src/dist/**/*.py") if private.search(file.read_text())]
    assert [file.name for file in files] == ["torch_private.py"]
