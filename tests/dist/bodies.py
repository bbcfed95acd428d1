"""Runs a function of a test file as the body of real processes: `bodies.py FILE NAME ARGS`."""

import inspect
import json
import os
import runpy
import sys

import support

ENV = {"PYTHONPATH": f"{support.ROOT}{os.pathsep}{support.ROOT / 'tests'}"}


def command(body, *args):
    return [__file__, inspect.getfile(body), body.__name__, json.dumps(args, default=str)]


def start(world_size, body, *args, env=None, **options):
    """Starts `body(*args)` on each rank, with no launcher there to clean up."""
    return support.ranks(world_size, *command(body, *args), env=ENV | (env or {}), **options)


def run(world_size, body, *args, **options):
    ranks = start(world_size, body, *args, **options)
    codes = [rank.wait().code for rank in ranks]
    assert codes == [0] * world_size, f"{codes}\n" + "\n".join(rank.output for rank in ranks)
    return ranks


def alone(body, *args, env=None, **options):
    """One process, with only the launcher variables that `env` gives."""
    return support.Process(*command(body, *args), env=ENV | (env or {}), **options)


if __name__ == "__main__":
    file, name, args = sys.argv[1:]
    runpy.run_path(file)[name](*json.loads(args))
