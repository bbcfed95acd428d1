"""Notices that the task's code was edited between two starts of a run."""

import hashlib
import os
import sys
from pathlib import Path

from . import provenance

# Of Muster's own modules, only these are a task's code.
TASK_CODE = ("muster.tasks", "muster.data", "muster.metrics")
NO_TASK_CODE = ("muster", "hydra_plugins", "__main__", "__mp_main__")
LIBRARY_FOLDERS = ("site-packages", "dist-packages", os.path.dirname(os.__file__) + os.sep)


def imported_code(paths: list[str]) -> dict[str, str]:
    """A hash of each imported file that is the user's own. `paths` is where the job's modules lie.

    A file stands under its module's name, which finds it again in a snapshot or a moved checkout.
    One that was imported in some other way stands under its path.
    """
    hashes = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and _is_task_code(name, file):
            found = _find(name, paths)
            key = name if found and found.samefile(file) else file
            hashes[key] = _hash(Path(file))
    return hashes


def edited_files(folder: Path, paths: list[str]) -> list[Path]:
    """The files that differ from those that the run last worked with."""
    recorded = [start["code"] for start in provenance.starts(folder) if "code" in start]
    return differing(recorded[-1], paths) if recorded else []


def differing(hashes: dict[str, str], paths: list[str]) -> list[Path]:
    """The files that have changed since `imported_code` gave these hashes."""
    edited = []
    for key, digest in hashes.items():
        file = Path(key) if os.path.isabs(key) else _find(key, paths)
        if file and file.is_file() and _hash(file) != digest:
            edited.append(file)
    return edited


def _is_task_code(name: str, file: str) -> bool:
    if name.partition(".")[0] in NO_TASK_CODE and not name.startswith(TASK_CODE):
        return False
    if any(folder in file for folder in LIBRARY_FOLDERS):
        return False
    return file.endswith(".py") and os.path.isabs(file) and os.path.isfile(file)


def _find(name: str, paths: list[str]) -> Path | None:
    """A module's file, found without importing it or its package."""
    package, *rest = name.split(".")
    if package == "muster":
        homes = [Path(__file__).parents[1]]
    else:
        homes = [Path(folder, package) for folder in [*paths, *sys.path]]
    for home in homes:
        stem = home.joinpath(*rest)
        for file in (stem / "__init__.py", Path(f"{stem}.py")):
            if os.path.isfile(file):
                return file
    return None


def _hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
