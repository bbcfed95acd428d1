"""Where the user's own code was when a job failed."""

import re
from pathlib import Path

from muster.runs.edits import LIBRARY_FOLDERS

FRAME = re.compile(r'^ *File "(.+)", line \d+, in .+\n(?: {4}\S.*\n)?', re.MULTILINE)
MOST_FRAMES = 6


def own_frames(trace: str) -> str:
    """The last frames of a traceback that are neither a library's nor Muster's."""
    others = *LIBRARY_FOLDERS, "<frozen "
    muster = Path(__file__).resolve().parents[1]
    frames = []
    for frame in FRAME.finditer(trace):
        file = Path(frame[1]).resolve()
        is_musters = file.is_relative_to(muster) and not file.is_relative_to(muster / "tasks")
        if not is_musters and not any(map(frame[1].__contains__, others)):
            frames.append(frame[0])
    return "".join(list(dict.fromkeys(frames))[-MOST_FRAMES:]).rstrip()
