"""`on_device.py TYPE SCRIPT ARGUMENTS` runs a script as it is, with that type of accelerator.

With WAITS=FILE, the file gets a line for each time that the host waits for the device.
"""

import importlib
import json
import os
import runpy
import sys
import traceback
import warnings
from pathlib import Path

import torch

from muster.dist.monitor import marks

TORCH = Path(torch.__file__).parent


def caller():
    """The innermost line that is neither torch's, nor Python's warnings', nor this file's."""
    skipped = (__file__, "simulated.py", "warnings.py")
    for frame in reversed(traceback.extract_stack()):
        if not (Path(frame.filename).is_relative_to(TORCH) or frame.filename.endswith(skipped)):
            return f"{Path(frame.filename).resolve()}:{frame.lineno}"
    return "autograd's thread"


def record_waits(kind, file):
    show = warnings.showwarning

    def record(message, *details):
        if "called a synchronizing" not in str(message):
            show(message, *details)
            return
        with open(file, "a") as stream:
            stream.write(json.dumps({"done": marks.status.step, "place": caller()}) + "\n")

    warnings.showwarning = record
    warnings.filterwarnings("always", "called a synchronizing")
    torch.get_device_module(kind).set_sync_debug_mode("warn")


if __name__ == "__main__":
    kind, *sys.argv = sys.argv[1:]
    if kind == "sim":
        importlib.import_module("gpu.simulated")
    if file := os.environ.get("WAITS"):
        record_waits(kind, file)
    runpy.run_path(sys.argv[0], run_name="__main__")
