"""`make wheels`: packs all that `make test-gpu` needs but torch, for a machine with no internet."""

import argparse
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "wheels"
EXTRAS = ("hf", "coco")
NEED_TORCH = ("peft", "accelerate")  # pip would bring a torch for these.


def pip(*arguments: object) -> None:
    """Runs pip with Muster's pinned versions."""
    command = [sys.executable, "-m", "pip", *arguments, "-q", "-c", ROOT / "constraints.txt"]
    if subprocess.call([str(word) for word in command]):
        sys.exit("Error: pip could not fetch the wheels. Its own message is above.")


def main() -> None:
    """Fills wheels/ anew, for Linux on this machine's kind of processor."""
    parser = argparse.ArgumentParser(description=__doc__)
    own = ".".join(platform.python_version_tuple()[:2])
    parser.add_argument("python", nargs="?", default=own, help="the other machine's, such as 3.12")
    python = parser.parse_args().python
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], "psutil"]
    wanted += [name for extra in EXTRAS for name in project["optional-dependencies"][extra]]
    wanted = [name for name in wanted if not name.startswith(("torch", "muster"))]
    if python == "3.14":  # pip reads a marker by the Python that runs it.
        wanted = [name for name in wanted if "< '3.14'" not in name]

    shutil.rmtree(WHEELS, ignore_errors=True)
    pip("wheel", "--no-deps", "-w", WHEELS, "antlr4-python3-runtime")  # It is published as source.
    tags = ["2014", *(f"_2_{minor}" for minor in range(17, 32))]
    options = [f"--platform=manylinux{tag}_{platform.machine()}" for tag in tags]
    options += [f"--python-version={python}", "--only-binary=:all:", f"--find-links={WHEELS}"]
    pip("download", "-d", WHEELS, *options, *wanted)
    pip("download", "-d", WHEELS, *options, "--no-deps", *NEED_TORCH)
    print(f"Copy {WHEELS} into the other machine's clone, and run `make test-gpu` there.")


if __name__ == "__main__":
    main()
