"""Random draws that depend on the seed and on what they are for, and on nothing else."""

import hashlib
import random
from typing import Any

import numpy as np
import numpy.random  # numpy would import it on first use, in every forked rank
import torch

cuda_twin: torch.Generator | None = None  # see recurrent.py


def seed_of(*key: object) -> int:
    """A 64-bit seed for `key`, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    """Seeds the CPU and `device`. torch.manual_seed visits every kind of device, which is slow."""
    torch.default_generator.manual_seed(seed)
    if device is None or device.type == "cpu":
        return
    if device.type == "cuda":
        (cuda_twin or torch.cuda.default_generators[device.index]).manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:  # torch asks this of every other backend.
        torch.get_device_module(device).manual_seed_all(seed)


def seed_all(*key: object, device: torch.device | None = None) -> None:
    """Seeds random, numpy and torch. Every draw follows this, so no generator is ever saved."""
    seed = seed_of(*key)
    random.seed(seed)
    np.random.seed(seed >> 32)
    seed_torch(seed, device)


def generator_states(device: torch.device | None = None) -> tuple[object, ...]:
    """Equal before and after some code only if that drew nothing from what `seed_all` seeds."""
    _, words, place, *_ = np.random.get_state()
    states = [torch.get_rng_state()]
    if device and device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return random.getstate(), words[0], place, *(state.numpy().tobytes() for state in states)


def save_generators() -> tuple[Any, ...]:
    """The states of the CPU's generators, for `restore_generators`."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def restore_generators(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
