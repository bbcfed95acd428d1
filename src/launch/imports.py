"""Importing torch is most of a start, so it gets some help."""

import cmath  # noqa: F401  sympy's one library, which could not load while torch's does
import ctypes
import functools
import gc
import pkgutil
import sys
import threading
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any


@functools.cache
def load(entry: str, *more_modules: str) -> Callable[..., Any]:
    """The function `module:name`."""
    gc.disable()  # Imports make no garbage worth the search.
    try:
        if "torch" not in sys.modules:
            _load_libtorch_beside_sympy()
        work, *_ = map(pkgutil.resolve_name, (entry, *more_modules))
    finally:
        gc.freeze()  # Later collections skip all this, and so do not copy a parent's pages.
        gc.enable()
    return work


def _load_libtorch_beside_sympy() -> None:
    """torch needs both. Python's own loader would hold the GIL, and a call through ctypes does not.

    If the library is not there, this does nothing, and `import torch` goes its usual way.
    """
    torch: Any = find_spec("torch")
    library = bytes(Path(torch.origin).with_name("lib") / "libtorch_cpu.so")
    loader = threading.Thread(target=ctypes.CDLL(None).dlopen, args=(library, sys.getdlopenflags()))
    loader.start()
    import sympy  # noqa: F401

    loader.join()
