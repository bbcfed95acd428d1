"""What reaches the terminal from which rank."""

import builtins
import functools
import logging
import sys
from typing import Any

_print = builtins.print
_make_record = logging.getLogRecordFactory()


def set_printing(enabled: bool) -> None:
    """Silences stdout unless `enabled`. Files, stderr and `print(..., force=True)` get through."""
    global _print
    if not hasattr(builtins.print, "by_muster"):
        _print = builtins.print
    original = _print

    @functools.wraps(original)  # numba looks print up by its module and name.
    def print(*values: Any, force: bool = False, **options: Any) -> None:
        if enabled or force or options.get("file") not in (None, sys.stdout):
            original(*values, **options)

    print.by_muster = True  # type: ignore[attr-defined]
    builtins.print = print


def name_rank_in_warnings(rank: int) -> None:
    """Marks records of WARNING and above, so that every handler shows the rank."""
    global _make_record
    if not hasattr(logging.getLogRecordFactory(), "by_muster"):
        _make_record = logging.getLogRecordFactory()
    original = _make_record

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = original(*args, **kwargs)
        if (record.levelno or 0) >= logging.WARNING:
            record.msg = f"[rank {rank}] {record.msg}"
        return record

    make_record.by_muster = True  # type: ignore[attr-defined]
    logging.setLogRecordFactory(make_record)


def restore() -> None:
    if hasattr(builtins.print, "by_muster"):
        builtins.print = _print
    if hasattr(logging.getLogRecordFactory(), "by_muster"):
        logging.setLogRecordFactory(_make_record)
