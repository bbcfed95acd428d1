"""`muster export`: a run's final model, in the form that its ecosystem loads."""

import argparse
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hydra.errors import HydraException
from torch import nn

from muster.app.loading import build, open_run
from muster.engine.checkpoint.adapters import options_of, start_of
from muster.engine.checkpoint.exporting import is_a, save_adapter
from muster.engine.checkpoint.loading import load_weights
from muster.engine.guards.fingerprints import fingerprints
from muster.engine.lazy.building import materialize
from muster.engine.task import defines
from muster.errors import InputError
from muster.runs.files import writing

DRAFT = ".export.tmp"


def main(argv: list[str]) -> int:
    """Exports the run that `argv` names. Returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="muster export",
        description="Writes a run's model for use without Muster. A Hugging Face model becomes a "
        "folder that from_pretrained loads, with its tokenizer or processor and with LoRA merged.",
    )
    parser.add_argument("run", type=Path, help="a finished run, or one of a run's checkpoints")
    parser.add_argument("dir", type=Path, help="a new or empty folder")
    parser.add_argument("overrides", nargs="*", help="as for evaluate.py")
    parser.add_argument("--adapter", action="store_true", help="write only the peft adapter")
    args = parser.parse_intermixed_args(argv)
    with _new_folder(args.dir.expanduser()) as folder:
        export(args.run, folder, args.overrides, args.adapter)
    print(f"Exported {args.run} to {args.dir}")
    return 0


def export(run: Path, folder: Path, overrides: list[str], adapter: bool) -> None:
    try:
        config, weights = open_run(run, overrides)
    except HydraException as error:
        raise InputError(f"{error}\nCheck the overrides.") from None
    task, model = build(config, weights, in_shards=True)
    base = _base_of(model) if adapter else {}
    model.train()  # as it was when its weights were saved
    load_weights(model, weights, config["weights_entry"], say=print)
    model.eval()

    if not adapter:
        if defines(task, "export_model"):
            materialize(model)
        task.export_model(model, folder)
    elif changed := [name for name, now in _base_of(model).items() if now != base[name]]:
        raise InputError(
            f"The run's {changed[0]} is not the base model's, and an adapter would lack that. "
            "Leave out --adapter."
        )
    else:
        save_adapter(model, folder)

    preprocessors = task.preprocessors(model)
    for preprocessor in preprocessors:
        preprocessor.save_pretrained(folder)
    if not preprocessors and (folder / "config.json").exists():
        print(
            "Warning: no tokenizer or processor was written. Return it from the task's "
            "preprocessors(model).",
            file=sys.stderr,
        )


def _base_of(model: nn.Module) -> dict[str, str]:
    """Fingerprints of the tensors that an adapter's folder would not hold."""
    if not is_a(model, "peft", "PeftModel"):
        raise InputError("The model has no peft adapter. Leave out --adapter.")
    if start := start_of(options_of(model)):
        raise InputError(
            f"init_lora_weights={start} has changed the base's weights, so the adapter would be "
            "wrong on the published model. Leave out --adapter."
        )
    state = model.state_dict()
    own = {id(one) for one in sys.modules["peft"].get_peft_model_state_dict(model, state).values()}
    return fingerprints({name: tensor for name, tensor in state.items() if id(tensor) not in own})


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill. Its files move into `folder` only once all are whole."""
    if folder.is_file() or any(path.name != DRAFT for path in folder.glob("*")):
        raise InputError(f"{folder} is not empty. Name a new folder.")
    is_new = not folder.exists()
    draft = folder / DRAFT
    shutil.rmtree(draft, ignore_errors=True)  # A killed export has left it.
    try:
        with writing(folder):
            draft.mkdir(parents=True)
            yield draft
            for path in draft.iterdir():
                path.rename(folder / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            if is_new:
                folder.rmdir()  # if nothing came of it
