"""Each private name of Hydra's still does what src/app needs, and is used in one module only."""

import sys

from hydra.core.plugins import Plugins

from muster.app import hydra_private
from support import ROOT


def test_the_command_line_is_parsed(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "-m", "--config-dir", "mine", "seed=1,2"])
    args = hydra_private.parse_command_line()
    assert (args.multirun, args.config_dir, args.overrides) == (True, "mine", ["seed=1,2"])


def test_a_config_source_is_read():
    Plugins.instance()  # which registers the kinds of source
    source = hydra_private.config_source("file", "main", str(ROOT / "conf"))
    assert source.load_config("task/digits").header["package"] == "_global_"


def test_no_other_module_has_one():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("hydra_plugins/**/*.py")]
    users = [file.name for file in files if "hydra._" in file.read_text()]
    assert users == ["hydra_private.py"]
