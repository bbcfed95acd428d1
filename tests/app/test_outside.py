"""Commands in a folder of the user's own, where nothing leads to the checkout."""

import json
import sys

from support import ROOT, Process, muster, train


def test_a_run_is_exported_and_loaded_from_anywhere(tmp_path):
    run = tmp_path / "run"
    train(run, "task=probe", "train.max_steps=2").ok()
    (start,) = json.loads((run / "provenance.json").read_text())["starts"]
    assert str(ROOT) not in start["paths"]  # `load` would put it on the path.
    muster("export", run, tmp_path / "exported").ok()
    assert (tmp_path / "exported" / "model.safetensors").exists()
    Process(sys.executable, "-c", f"import muster; muster.load({str(run)!r})").ok()
