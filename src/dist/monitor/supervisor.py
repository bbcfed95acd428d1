"""A process beside each rank, for when none of the rank's threads can run: one holds the GIL.

A timer inside the rank would need no GIL either, but would take a suspended job for a hung one.
watchdog.py starts this file as a script. It imports little, so that it starts in milliseconds.
"""

import json
import os
import select
import signal
import sys
import threading
import time

DUMP_SIGNAL = signal.SIGURG  # A process that has no handler for it takes no harm.
LAST_WORDS_SECONDS = 4.0
VERDICT_SECONDS = 5.0  # for the other ranks to name this one, before it is killed
STDIN = 0
STDERR = 2


def dump_stacks(pid: int, pipe: int, seconds: float) -> list[str]:
    """The stacks that a process's faulthandler writes to `pipe`, with the main thread's last."""
    os.kill(pid, DUMP_SIGNAL)
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    text = b""
    while poll.poll(50 if text else 1000 * seconds) and (more := os.read(pipe, 1 << 16)):
        text += more
    threads = text.decode(errors="replace").strip().split("\n\n") if text else []
    # faulthandler lists the latest call first, after a heading.
    return ["\n".join(reversed(thread.splitlines()[1:13])) for thread in threads]


def is_stopped(pid: int) -> bool:
    """Whether SIGSTOP or a debugger has stopped the process. Only Linux tells."""
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] in "Tt"
    except OSError:
        return False


class Supervisor:
    """Reads the watchdog's heartbeats from stdin, and kills the rank once they have stopped."""

    def __init__(self, orders: dict) -> None:
        self.pid: int = orders["pid"]
        self.command: int = orders["command"]  # the process that the user started
        self.timeout: float = orders["timeout"]
        self.warn_after: float = orders["warn_after"]
        self.remind_after: float = orders["remind_after"]
        self.has_peers: bool = orders["has_peers"]
        self.pipe: int = orders["pipe"]
        self.recorder: list[str] = orders["recorder"]  # a command, which is given the cause
        self.who: str = orders["who"]
        self.long_work = ""
        self.unread = b""

    def watch(self) -> None:
        """Returns when the rank has ended."""
        silence = 0.0
        last = time.monotonic()
        while os.getppid() == self.pid:
            if select.select([STDIN], [], [], 0.25)[0]:
                if not self.read_heartbeats():
                    return
                silence = 0.0
            now = time.monotonic()
            before = silence
            if not self.is_suspended():
                silence += min(now - last, 1.0)  # More means that this process was suspended.
            last = now
            if self.long_work and not is_stopped(self.pid):
                if silence // self.remind_after > before // self.remind_after:
                    say(f"Warning: Still going on {self.who}: {self.long_work}.")
            elif silence > self.timeout:
                self.end_rank(silence)
                return
            elif before <= self.warn_after < silence:
                say(f"Warning: {self.describe(silence)}.")

    def is_suspended(self) -> bool:
        """Whether the user has stopped the command, so that no time passes."""
        awaited_for_ever = self.has_peers and self.long_work and self.command == self.pid
        return is_stopped(self.command) and not awaited_for_ever

    def read_heartbeats(self) -> bool:
        """False once the rank has closed the pipe."""
        data = os.read(STDIN, 1 << 16)
        *lines, self.unread = (self.unread + data).split(b"\n")
        if lines:
            self.who, self.long_work = json.loads(lines[-1])
        return bool(data)

    def describe(self, silence: float) -> str:
        """What is wrong with the rank."""
        state = "is frozen" if is_stopped(self.pid) else "holds the GIL"
        return f"{self.who} has not answered for {silence:.0f} s: it {state}"

    def end_rank(self, silence: float) -> None:
        """Says why, and kills the rank. A disk that blocks cannot hold that up."""
        began = time.monotonic()
        speaker = threading.Thread(target=self.explain, args=(silence,), daemon=True)
        speaker.start()
        speaker.join(LAST_WORDS_SECONDS)
        grace = VERDICT_SECONDS if self.has_peers and not self.long_work else 0
        while os.getppid() == self.pid:
            if time.monotonic() > began + grace:
                os.kill(self.pid, signal.SIGKILL)
                return
            time.sleep(0.05)

    def explain(self, silence: float) -> None:
        """Prints the cause with the rank's stack, and has it recorded."""
        import subprocess

        cause = f"{self.describe(silence)}; dist.timeout is {self.timeout:g} s."
        stacks = [] if is_stopped(self.pid) else dump_stacks(self.pid, self.pipe, 1.0)
        if stacks:
            cause += f"\nIt is stuck here:\n{stacks.pop()}"
        libraries = os.path.dirname(os.__file__), os.path.dirname(__file__)
        for stack in stacks:
            latest_call = stack.rpartition("\n")[2]
            if "site-packages" in latest_call or not any(one in latest_call for one in libraries):
                cause += f"\nAnother of its threads is here:\n{stack}"
        say(f"\nError: {cause}")
        if self.recorder:
            subprocess.run([*self.recorder, cause], stdin=subprocess.DEVNULL, check=False)


def say(text: str) -> None:
    """Writes a line to stderr, if that is still there."""
    try:
        os.write(STDERR, f"{text}\n".encode(errors="replace"))
    except OSError:
        return


if __name__ == "__main__":
    Supervisor(json.loads(sys.argv[1])).watch()
    os._exit(0)
