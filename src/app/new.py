"""`muster new`: writes a small task into mine/, to edit into your own."""

import argparse
import keyword
import os
import re
import sys
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from muster.app.mine import MINE
from muster.errors import InputError
from muster.runs.files import writing

# Hydra reads these as values, so that task=NAME would not find the file.
VALUES = ("null", "true", "false", "inf", "nan")
# These mean something else in mine/.
RESERVED = ("mine", "task", "resolvers")


def main(argv: list[str]) -> int:
    """Writes the task that `argv` names. Returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="muster new",
        description="Writes mine/NAME.py and mine/task/NAME.yaml in the working folder: a small "
        "task that trains as it is.",
    )
    parser.add_argument("name", metavar="NAME", help="such as cats or my_task")
    name = parser.parse_args(argv).name
    require_identifier(name)
    module = MINE / f"{name}.py"
    config = MINE / "task" / f"{name}.yaml"
    if owner := taken_by(name, [module, MINE / name, config]):
        raise InputError(f"The name {name} is taken by {owner}. Choose another.")

    create({module: fill_in("new_task.py.in", name), config: fill_in("new_task.yaml.in", name)})
    print(f"Wrote {module} and {config}. Try them as they are, and then make them yours:\n")
    print(f"    muster train task={name}")
    print(f"    muster check task={name}")
    return 0


def require_identifier(name: str) -> None:
    """Raises unless Python can import a module of this name, and Hydra can take it."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(
            f"{name!r} cannot name a task. Give an identifier such as my_task: a letter from a to "
            "z, and then letters, digits or _."
        )
    if keyword.iskeyword(name) or name.lower() in VALUES:
        raise InputError(f"{name} is a keyword of Python or Hydra. Choose another name.")


def taken_by(name: str, own_paths: list[Path]) -> str | None:
    """What has this name already. The new files would hide it, or be hidden by it."""
    for path in [*own_paths, Path(f"{name}.py"), Path(name, "__init__.py")]:
        if os.path.lexists(path):
            return str(path)
    if name in RESERVED:
        return "Muster"
    if files("muster.conf").joinpath("task").joinpath(f"{name.lower()}.yaml").is_file():
        return "one of Muster's own tasks"
    spec = find_spec(name)
    # A folder in the working folder, such as one of data, also passes for a package.
    is_only_a_folder = spec and not spec.origin and Path(name).is_dir()
    if name in sys.stdlib_module_names or (spec and not is_only_a_folder):
        return "a Python module"
    return None


def fill_in(template: str, name: str) -> str:
    """The text of a template, for the task `name`."""
    words = [word[:1].upper() + word[1:] for word in name.split("_")]
    kind = "".join(words).removesuffix("Task") or "My"
    text = files("muster.app").joinpath(template).read_text(encoding="utf-8")
    return Template(text).substitute(name=name, kind=f"{kind}Task")


def create(texts: dict[Path, str]) -> None:
    """Writes all the files or none, and replaces no file."""
    made = []
    try:
        for path, text in texts.items():
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("x", encoding="utf-8") as file:
                    made.append(path)
                    file.write(text)
    except BaseException:
        for path in made:
            path.unlink()
        raise
