"""`marked.py SCRIPT ARGUMENTS` runs a script, and notes in $NULL_LOG where each step begins."""

import os
import runpy
import sys

from muster.dist.monitor import marks


def mark(place):
    with open(os.environ["NULL_LOG"], "a") as log:
        log.write(f"pid={os.getpid()} tid=0 gpu=0 mark {place}\n")


if __name__ == "__main__":
    marks.on_place = mark
    del sys.argv[0]
    if sys.argv[0] == "muster":
        runpy.run_module("muster", run_name="__main__")
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
