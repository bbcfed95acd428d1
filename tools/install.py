"""Makes .venv and installs Muster in it. The Makefile runs it: `install.py [EXTRA]`.

It has to explain itself on a Python that is too old for Muster, so it keeps to Python 3.6.
"""

import os
import subprocess
import sys
from pathlib import Path

OLDEST = (3, 11)
TESTED = ("3.14", "3.13", "3.12", "3.11")
VENV = Path(".venv")
PYTHON = VENV / "bin" / "python"
PIP = VENV / "bin" / "pip"
INDEX_FILE = VENV / ".torch-index"


def stop(message: str) -> None:
    """Ends with one message."""
    sys.exit(f"Error: {message}")


def succeeds(*command: object) -> bool:
    """Whether the command starts and ends with status 0. Its output is dropped."""
    words = [str(word) for word in command]
    try:
        return subprocess.call(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) == 0
    except OSError:
        return False


def is_new_enough(python: object) -> bool:
    """Whether this interpreter starts, and is one that Muster runs on."""
    return succeeds(python, "-c", f"import sys; sys.exit(sys.version_info < {OLDEST})")


def refuse_old_python() -> None:
    """Stops if the interpreter that would make .venv is too old."""
    if sys.version_info >= OLDEST:
        return
    newer = [f"python{version}" for version in TESTED if is_new_enough(f"python{version}")]
    if newer:
        remedy = f"Add PYTHON={newer[0]} to the make command."
    else:
        remedy = (
            "Load a newer one (see `module avail python` on a cluster), or run one of these and "
            "then make again:\n"
            "  uv venv --python 3.13 .venv\n"
            "  conda create -n muster -c conda-forge python=3.13 && conda activate muster"
        )
    found = sys.version.split()[0]
    stop(f"Muster needs Python {TESTED[-1]} or later, and {sys.executable} is {found}. {remedy}")


def fault_of_venv() -> str:
    """Why the existing .venv cannot be used. Empty if it can."""
    if not succeeds(PYTHON, "-c", ""):
        return "its Python does not start"
    if not is_new_enough(PYTHON):
        return f"its Python is older than {TESTED[-1]}"
    if PIP.exists() and not succeeds(PIP, "--version"):
        return "its programs do not start, as after a move of the folder"
    return ""


def set_aside(fault: str) -> None:
    """Renames .venv. It is not deleted, since it may work on another machine that shares it."""
    aside = Path(".venv.broken")
    while os.path.lexists(aside):
        aside = Path(f"{aside}_")
    VENV.rename(aside)
    print(f".venv is made again, since {fault}. The old one is now {aside}; you may delete it.")


def make_venv() -> None:
    """Leaves a .venv that works and has pip."""
    exists = os.path.lexists(VENV)
    fault = fault_of_venv() if exists else ""
    if fault or not exists:
        refuse_old_python()
        if fault:
            set_aside(fault)
        subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", str(VENV)])
    if succeeds(PYTHON, "-m", "pip", "--version"):
        return
    if not succeeds(PYTHON, "-m", "ensurepip", "--default-pip"):
        stop(
            "The Python of .venv cannot install pip. On Debian or Ubuntu, run `sudo apt install "
            "python3-venv`. Without root, run `uv venv --clear --seed .venv`. Then make again."
        )


def pip_install(*arguments: str) -> None:
    """Installs the pinned versions, with pip's progress bars."""
    sys.stdout.flush()
    command = [str(PYTHON), "-m", "pip", "install", "--constraint", "constraints.txt", *arguments]
    if subprocess.call(command) != 0:
        stop(
            "pip failed, as it says above. Fix that and make again. It needs the internet, 10 GB "
            f"of disk, and Python {TESTED[-1]} to {TESTED[0]}; docs/install.md has other ways."
        )


def remembered_index() -> str:
    """The TORCH_INDEX that the torch of .venv came from. Empty for pip's own index."""
    return INDEX_FILE.read_text() if INDEX_FILE.exists() else ""


def main() -> None:
    """Installs the checkout, editable, with the extra that the command line names."""
    target = f".[{sys.argv[1]}]" if sys.argv[1:] else "."
    index = os.environ.get("TORCH_INDEX") or remembered_index()
    make_venv()
    if index != remembered_index():
        # torch alone, since its index need not have the pinned versions of what torch needs.
        pip_install("--index-url", index, "--force-reinstall", "--no-deps", "torch")
        INDEX_FILE.write_text(index)
    sources = ["--extra-index-url", index] if index else []
    pip_install(*sources, "--editable", target)


if __name__ == "__main__":
    main()
