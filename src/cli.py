"""The commands. train.py is `muster train`, and evaluate.py is `muster evaluate`."""

import os
import sys
import traceback
from importlib import import_module

from muster.dist import DistError
from muster.dist.identity import find_launcher
from muster.errors import InputError

TOOLS = {
    "new": "app.new",
    "check": "check.command",
    "status": "view.status",
    "report": "view.report",
    "export": "app.export",
    "cancel": "launch.cancel",
}
PROGRAMS = ("train.py", "evaluate.py", "muster")
USAGE = """\
usage: muster COMMAND ...

  new NAME               write a small task into mine/, to make your own
  train [overrides]      train a task; the same as train.py
  evaluate [overrides]   evaluate weights or score predictions; the same as evaluate.py
  check [overrides]      try the promises on a task, for a few steps
  status [DIR ...]       list runs and sweeps
  report DIR ...         write report.html in the first DIR
  export RUN DIR         write a run's model for use without Muster
  cancel DIR             end a run's or a sweep's SLURM jobs

Each command takes --help."""


def fix_hash_seed() -> None:
    """Starts the interpreter again with PYTHONHASHSEED=0, unless the user has set it.

    Python salts the hashes of text anew in each process, so class ids taken from a `set` would
    differ after a resume and in evaluate.py. Forked ranks inherit the salt from here.
    """
    if os.environ.get("PYTHONHASHSEED") or sys.flags.ignore_environment:
        return
    if find_launcher(os.environ) != "single" or sys.gettrace():
        return
    # A debugger or a user's own program would lie lower on the stack, and must not run twice.
    files = [frame.filename for frame in traceback.extract_stack()]
    program = next(file for file in files if "runpy" not in os.path.basename(file))
    own_main = os.path.join(os.path.dirname(__file__), "__main__.py")
    if os.path.basename(program) in PROGRAMS or program == own_main:
        sys.stdout.flush()
        os.environ["PYTHONHASHSEED"] = "0"
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def run(command: str) -> int:
    """Runs a command on `sys.argv`, and returns its exit status."""
    try:
        if command == "export":  # It builds the task, as training did.
            fix_hash_seed()
        if command in TOOLS:
            return import_module(f"muster.{TOOLS[command]}").main(sys.argv[1:])
        fix_hash_seed()
        from muster.app.experiment import Experiment  # Hydra is slow to import, for `status`.

        return Experiment(command).main()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`. Python would complain of it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, DistError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2


def main() -> int:
    """The `muster` command."""
    command = sys.argv[1] if sys.argv[1:] else ""
    if command in ("train", "evaluate", *TOOLS):
        sys.argv[:2] = [f"muster {command}"]
        return run(command)
    asked = command in ("-h", "--help")
    print(USAGE, file=sys.stdout if asked else sys.stderr)
    return 0 if asked else 2
