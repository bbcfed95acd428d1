"""Ranks on GPUs, with real NCCL between them even where the machine has only one."""

import os

import support

NAMES = list(filter(None, os.environ["GPUS_FOR_TESTS"].split(",")))
ALL = {"CUDA_VISIBLE_DEVICES": ",".join(NAMES)}


def place(rank, world_size):
    """NCCL refuses two ranks on one GPU, unless it takes them for ranks on different hosts."""
    if world_size <= len(NAMES):
        return ALL
    own_host = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"host{rank}"}
    return own_host | {"CUDA_VISIBLE_DEVICES": NAMES[rank % len(NAMES)], "NCCL_IB_DISABLE": 1}


def start(world_size, *argv, env=None):
    return support.ranks(world_size, *argv, env=env, place=place, cold=True)


def train(folder, world_size, *overrides, **env):
    return start(world_size, *support.train_command(folder, *overrides), env=env)


def evaluate(folder, world_size, *overrides, **env):
    return start(world_size, *support.evaluate_command(folder, *overrides), env=env)


def codes(ranks):
    return [rank.wait().code for rank in ranks]


def ok(ranks):
    assert not any(codes(ranks)), "\n".join(rank.output for rank in ranks)
    return ranks
