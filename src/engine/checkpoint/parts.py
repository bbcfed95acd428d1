"""A checkpoint is a dict of named parts, each with torch's `state_dict` and `load_state_dict`."""

from typing import Any

from muster.engine.parts.layout import Layout
from muster.errors import InputError

from .reading import Checkpoint, OpenCheckpoint

# state.json has a part under its name, except that the entries of these lie side by side: under
# "loop", which is read first, or at the top. The weights are loaded before the model is sharded.
IN_LOOP = (
    "loop",
    "threads",
    "data",
    "modes",
    "batches",
    "log",
    "targets",
    "bad_samples",
    "bad_steps",
)
AT_TOP = ("weights", "optimizers")


class Parts(dict[str, Any]):
    """All that a run needs to go on. Every rank must call its methods."""

    def __init__(self, checkpoint: Checkpoint | None, loop: dict[str, Any], layout: Layout) -> None:
        """`checkpoint` is where the run starts, if anywhere, and `loop` is its small state."""
        self.checkpoint = checkpoint
        self.loop = loop
        self.layout = layout
        self.parameters: dict[str, Any] = {}  # A parameter's state is read into its layout.
        self.opened: OpenCheckpoint | None = None

    def keep(self, **parts: Any) -> None:
        """Gives each part its state from the checkpoint, and saves it from now on."""
        for name, part in parts.items():
            if name in self:
                raise InputError(f"A checkpoint has a part named {name} already. Choose another.")
            self[name] = part
            self.restore(name)

    def restore(self, name: str) -> None:
        """A part that the checkpoint lacks stays as it was built."""
        if (state := self.read(name)) is not None:
            self[name].load_state_dict(state)

    def read(self, name: str) -> Any:
        """A part's state in the checkpoint, or None."""
        if not self.checkpoint:
            return None
        if name in IN_LOOP:
            return self.loop
        if name == "task":
            return self.loop["task"]
        self.opened = self.opened or self.checkpoint.open_together(self.layout)
        if name == "optimizers":
            return self.opened.read(("optimizer", "more_optimizers"), self.parameters)
        return self.opened.read((name,), self.parameters).get(name)

    def close(self) -> None:
        """Lets go of the checkpoint's files, which the run will remove one day."""
        self.checkpoint = None
        self.opened = None

    def state_dict(self) -> dict[str, Any]:
        """Each part's state, under its name."""
        return {name: part.state_dict() for name, part in self.items()}


def as_stored(states: dict[str, Any]) -> dict[str, Any]:
    """The parts' states, arranged as state.json has them."""
    stored: dict[str, Any] = {"loop": {"task": states["task"]}}
    for name in AT_TOP:
        stored |= states[name]
    for name, state in states.items():
        if name in IN_LOOP:
            stored["loop"] |= state
        elif name in stored:
            raise InputError(f"A checkpoint has an entry named {name} already. Choose another.")
        elif name not in (*AT_TOP, "task"):
            stored[name] = state
    return stored
