"""A copy of the code as it is now, for a job that starts later."""

import importlib.util
import os
import shutil
import site
import stat
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from functools import reduce
from operator import and_
from pathlib import Path

from muster.runs.files import RunError, writing

CODE = (".py", ".pyi", ".yaml", ".yml", ".toml", ".sh", ".so", ".c", ".cpp", ".cu", ".h")
SMALL = 1 << 20  # In a package, files up to this size are copied whatever they hold.
LEFT_OUT = (".*", "__pycache__", "*.egg-info")
OUTPUTS = ("outputs", "multirun", "wandb", "node_modules")
# What shows a folder to be an environment, a run or a sweep.
MARKS = ("pyvenv.cfg", "conda-meta", "result.json", "sweep.json", "slurm/job.json")


def installed(path: Path) -> bool:
    """Whether a resolved path lies in the standard library or in site-packages."""
    homes = [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)]
    return any(path.is_relative_to(Path(home).resolve()) for home in homes)


def _packages(names: Iterable[str], roots: list[Path]) -> dict[str, Path]:
    """Muster, and what the config names that is under development elsewhere."""
    found = {"muster": Path(__file__).resolve().parents[1]}
    for name in filter(str.isidentifier, set(names)):
        spec = importlib.util.find_spec(name)
        if spec and spec.has_location and spec.origin:
            path = Path(spec.origin).resolve()
            path = path.parent if spec.submodule_search_locations else path
            if not installed(path) and path.parent not in roots:
                found.setdefault(name + path.suffix if path.is_file() else name, path)
    return found


def _has_code(folder: Path) -> bool:
    """Looks no deeper than this, because a dataset's folders are slow to list."""
    return any(folder.glob("*.py")) or any(folder.glob("*/*.py"))


def _plan(
    path: Path, place: Path, exclude: list[str], skipped: tuple[Path, ...], top: bool = False
) -> Iterator[tuple[Path, Path, bool]]:
    """Each source, its place in the snapshot, and whether it is copied rather than linked."""
    real = path.resolve()
    if path.is_file():
        packaged = (path.parent / "__init__.py").exists() and path.stat().st_size <= SMALL
        yield real, place, path.suffix in CODE or packaged
    elif path.is_dir() and os.access(path, os.R_OK) and real not in skipped:
        in_package = (path.parent / "__init__.py").exists() and any(path.glob("*.yaml"))
        is_output = path.name in OUTPUTS or any((path / mark).exists() for mark in MARKS)
        if is_output and not top and not (path / "__init__.py").exists():
            return
        if not (top or in_package or _has_code(path)):
            yield real, place, False
            return
        for entry in sorted(path.iterdir()):
            below = place / entry.name
            names = entry.name, Path(*below.parts[1:]).as_posix()
            if not any(fnmatch(name, pattern.rstrip("/")) for name in names for pattern in exclude):
                yield from _plan(entry, below, exclude, (*skipped, real))


def _mode(folder: Path) -> int:
    """Its permissions, less those of anyone whom a folder above it keeps out."""
    mode = folder.stat().st_mode & 0o777 | 0o700
    for above in folder.parents:
        for may_enter, rights in (stat.S_IXGRP, stat.S_IRWXG), (stat.S_IXOTH, stat.S_IRWXO):
            if not above.stat().st_mode & may_enter:
                mode &= ~rights
    return mode


def take(
    folder: Path, paths: list[str], modules: Iterable[str], exclude: list[str], limit_mb: float
) -> list[str]:
    """Copies `paths` and `modules` into `folder`. Returns what to put on PYTHONPATH.

    Data that lies among the code is linked, so that paths relative to a module still work.
    """
    paths = [*paths, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    roots = [
        root
        for root in dict.fromkeys(Path(path).resolve() for path in paths)
        if root.is_dir() and not installed(root) and not any(root.glob("*.dist-info"))
    ]
    packages = _packages(modules, roots)
    places = {f"path{number}": root for number, root in enumerate(roots)}
    plan: list[tuple[Path, Path, bool]] = []
    for name, source in (packages | places).items():
        # A package that lies in a root is copied once, and the run's own folder never.
        skipped = tuple({folder.parents[1], *packages.values()} - {source})
        plan += _plan(source, Path(name), [*LEFT_OUT, *exclude], skipped, top=True)

    sizes = {source: source.stat().st_size for source, _, copied in plan if copied}
    if (total := sum(sizes.values()) / 1e6) > limit_mb:
        largest = ", ".join(map(str, sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]))
        raise RunError(
            f"The code to snapshot is {total:.1f} MB, and dist.snapshot_mb is {limit_mb:g}. The "
            f"largest files are {largest}. Name what to leave out in dist.snapshot_exclude, or "
            "raise the limit."
        )
    with writing(folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, mode=0o700)
        for source, place, copied in plan:
            for depth in reversed(range(len(place.parts) - 1)):
                if not (inner := folder / place.parents[depth]).exists():
                    inner.mkdir(_mode(source.parents[min(depth, len(source.parents) - 1)]))
            if copied:
                shutil.copy(source, folder / place)
            elif not folder.is_relative_to(source):
                (folder / place).symlink_to(source)
        folder.chmod(folder.parent.stat().st_mode & reduce(and_, map(_mode, roots), 0o777))
    return [".", *places]
