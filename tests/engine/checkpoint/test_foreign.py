"""Weights as other trainers save them."""

import argparse
import collections
import enum
import json
import os
import pickle
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import nn

import support
from muster.engine.checkpoint.foreign import choose, holds_weights, read_entries, translate
from muster.engine.checkpoint.loading import load_weights
from muster.engine.checkpoint.weights import read_weights_here
from muster.errors import InputError


def net(seed=0, classes=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, classes))


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def holder(**modules):
    return nn.ModuleDict(modules)


def shapes_of(model):
    return {key: getattr(value, "shape", None) for key, value in model.state_dict().items()}


def assert_same(state, expected):
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=0)


A = net(1).state_dict()
B = net(2).state_dict()


@pytest.fixture
def load(tmp_path):
    def load(content, model=None, entry=None, **options):
        torch.save(content, tmp_path / "w.pth", **options)
        entries = pickle.loads(pickle.dumps(read_entries(tmp_path / "w.pth")))
        return choose(entries, shapes_of(model or net()), "w.pth", entry)

    return load


def options_in(message):
    """Each `weights_entry` of a message, as it arrives through a shell and Hydra."""
    words = [shlex.split(word)[0] for word in re.findall(r"weights_entry=\S+", str(message))]
    values = [override.value() for override in OverridesParser.create().parse_overrides(words)]
    assert all(isinstance(value, str) for value in values)
    return values


def adam_state():
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (A, ""),
        (A | {"epoch": 3, "args": argparse.Namespace()}, ""),
        (under("_orig_mod.", A), ""),
        ({key.replace("0.", "0._orig_mod."): value for key, value in A.items()}, ""),
        ({key.replace("2.", "2.module."): value for key, value in A.items()}, ""),
        (under("module.", A), "'module.'"),
        ({"model": under("module._orig_mod.", A)}, "'model'"),
        ({"model_state_dict": A, "loss": torch.tensor(0.1), "epoch": 1}, "'model_state_dict'"),
        ({"state_dict": under("net.", A) | {"criterion.weight": torch.ones(3)}}, "'net.'"),
        ({"student": under("module.backbone.", A), "step": 1}, "'module.backbone.'"),
        ({"state": {"nets": {"g": A, "d": nn.Linear(9, 9).state_dict()}}}, "'state.nets.g'"),
        ({"last": A, "best": {key: value.clone() for key, value in A.items()}}, "'last'"),
        ((A, 7), "'0'"),
        (argparse.Namespace(weights=A), "'weights'"),
        ({"net": collections.defaultdict(list, A)}, "'net'"),
    ],
)
def test_the_entry_and_prefix_are_found(load, content, said):
    state, line = load(content)
    assert_same(state, A)
    assert said in line
    assert bool(line) == bool(said)
    assert "\n" not in line


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_objects_beside_the_weights_are_passed_over(tmp_path, monkeypatch, protocol, zipped):
    gone = type(sys)("gone")
    gone.Config = type("Config", (dict,), {"__module__": "gone"})
    gone.Steps = type("Steps", (list,), {"__module__": "gone"})
    gone.Mode = enum.Enum("Mode", "fast", module="gone")
    marked = torch.ones(2)
    marked.note = Path("x")
    weights = A | {
        "p": nn.Parameter(torch.ones(2)),
        "marked": marked,
        "h": torch.ones(2).bfloat16(),
    }
    if zipped:
        weights["small"] = torch.ones(2).to(torch.float8_e4m3fn)
    content = {
        "model": weights,
        "optimizer": adam_state(),
        "args": argparse.Namespace(out=Path("out"), device=torch.device("cpu"), act=nn.GELU),
        "best": [np.float64(0.5), np.arange(3), np.random.RandomState(0), np.random.default_rng()],
        "cfg": OmegaConf.create({"a": {"b": [1, {"c": "${a}"}]}}),
        "own": [gone.Config(a=1), gone.Steps([1]), gone.Steps([1, 2]), {gone.Mode.fast: {1, 2}}],
        "more": [collections.deque([1]), range(3), b"\xff", os.getcwd, frozenset([1])],
        "criterion": nn.CrossEntropyLoss(torch.ones(3)),
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone", gone)
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
        torch.save(content, tmp_path / "w.pth", **options)
    entries = read_entries(tmp_path / "w.pth")
    assert list(entries) == ["model"]
    assert_same(entries["model"], weights)


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_is_run(load, tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    state, _ = load({"model": A, "x": MakesFolder()}, _use_new_zipfile_serialization=zipped)
    assert_same(state, A)
    (tmp_path / "bare.pth").write_bytes(pickle.dumps(MakesFolder(), 2))
    with pytest.raises(InputError, match="not written by torch"):
        read_entries(tmp_path / "bare.pth")
    assert not (tmp_path / "made").exists()


def test_extra_state_is_kept(load):
    class Counting(nn.Linear):
        def get_extra_state(self):
            return {"seen": torch.tensor(4), "name": "x"}

        def set_extra_state(self, state):
            pass

    model = holder(layer=Counting(2, 2))
    state, _ = load({"net": model.state_dict(), "args": argparse.Namespace()}, model)
    assert state["layer._extra_state"] == {"seen": 4, "name": "x"}


def test_a_new_head_and_stray_keys_are_left_for_the_caller(load):
    saved = A | {"old.weight": torch.ones(1)}
    state, _ = load(
        {"state_dict": under("net.", saved) | under("aux.", {"w": A["0.bias"]})}, net(0, 7)
    )
    assert_same(state, saved)


def test_a_backbone_goes_into_the_model_that_wraps_it(load):
    model = holder(backbone=net(), head=nn.Linear(3, 2))
    head = under("head.", nn.Linear(3, 2).state_dict())
    assert_same(load(A, model)[0], under("backbone.", A))
    assert_same(load({"state_dict": under("net.", A)}, model)[0], under("backbone.", A))
    assert_same(load(under("trunk.", A) | head, model)[0], under("backbone.", A) | head)
    assert_same(load(A, holder(_orig_mod=net()))[0], under("_orig_mod.", A))


def test_modules_that_were_saved_apart_are_joined(load):
    content = {"encoder": A, "decoder": B, "loss": torch.tensor(1.0), "epoch": 2}
    state, _ = load(content, holder(encoder=net(), decoder=net()))
    assert_same(state, under("encoder.", A) | under("decoder.", B))


@pytest.mark.parametrize(("saved", "built"), [(1, 2), (2, 1)])
def test_blocks_keep_their_numbers_in_a_model_of_another_depth(load, saved, built):
    state = holder(blocks=nn.ModuleList(net(seed) for seed in range(saved))).state_dict()
    model = holder(blocks=nn.ModuleList(net() for _ in range(built)))
    assert_same(load({"state_dict": under("net.", state)}, model)[0], state)
    assert load(state, model)[1] == ""


def test_one_layer_that_agrees_by_chance_is_no_fit(load):
    saved = holder(a=nn.Linear(4, 5), b=nn.Linear(5, 9)).state_dict()
    assert_same(load(saved)[0], saved)


@pytest.mark.parametrize(
    "content",
    [
        {"student": under("module.backbone.", A), "teacher": under("backbone.", B)},
        {"state_dict": under("encoder_q.", A) | under("encoder_k.", B)},
        under("net.", A) | under("net.ema.", B),
        {"net": A, "callbacks": {"EMA{'decay': 0.9, 'é': [1]}": B}},
        {"null": A, "1e3": B},
        [A, B],
    ],
)
def test_a_tie_names_both_and_each_option_works(load, content):
    with pytest.raises(InputError, match="more than one way") as error:
        load(content)
    first, second = options_in(error.value)
    assert_same({key: load(content, entry=first)[0][key] for key in A}, A)
    assert_same(load(content, entry=second)[0], B)


def test_a_tie_in_the_model_names_both(load):
    model = holder(student=net(), teacher=net())
    with pytest.raises(InputError) as error:
        load(A, model)
    for option, prefix in zip(options_in(error.value), ["student.", "teacher."], strict=True):
        assert_same(load(A, model, option)[0], under(prefix, A))


def test_the_usual_entry_wins_a_tie_and_the_line_names_the_other(load):
    content = {"model_ema": B, "model": under("module.", A)}
    state, line = load(content)
    assert_same(state, A)
    assert options_in(line) == ["model_ema"]
    assert_same(load(content, entry="model_ema")[0], B)
    assert_same(load(content, entry="model")[0], A)


def test_an_entry_may_be_named_by_a_part_and_a_wrong_name_lists_the_right_ones(load):
    content = {"state_dict": under("student.net.", A) | under("teacher.net.", B)}
    assert_same(load(content, entry="teacher")[0], B)
    with pytest.raises(InputError, match=r"(?s)techer names nothing.*state_dict\.teacher\.net"):
        load(content, entry="techer")


def sharded(folder, name="model.safetensors", save=save_file):
    shard_of = {key: f"{key[0]}-{name}" for key in A}
    for shard in set(shard_of.values()):
        save({key: A[key] for key in A if shard_of[key] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder / f"{name}.index.json"


@pytest.mark.parametrize(
    ("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_hugging_face_folders(tmp_path, name, save):
    assert not holds_weights(tmp_path)
    index = sharded(tmp_path, name, save)
    assert holds_weights(tmp_path)
    assert_same(read_entries(tmp_path)[""], A)
    assert_same(read_entries(index)[""], A)

    (tmp_path / f"1-{name}").replace(tmp_path / f"2-{name}")
    with pytest.raises(InputError, match=f"lacks 1 of its 3 shards, such as 1-{name}"):
        read_entries(tmp_path)
    save(dict(A), tmp_path / f"1-{name}")
    with pytest.raises(InputError, match="different saves"):
        read_entries(tmp_path)
    save(dict(B), tmp_path / name)
    assert_same(read_entries(tmp_path)[""], B)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_be_read_gets_its_cause(tmp_path):
    torch.save(net(), tmp_path / "whole.pt")
    torch.save(net(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.save({"model": net(), "loss": torch.ones(())}, tmp_path / "inside.pt")
    torch.jit.script(nn.Linear(2, 2)).save(tmp_path / "script.pt")
    torch.save({"optimizer": adam_state()}, tmp_path / "adam.pt")
    save_file(dict(A), tmp_path / "cut.safetensors")
    torch.save(A, tmp_path / "cut.pt")
    for name in ("cut.pt", "cut.safetensors"):
        os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 30)
    (tmp_path / "lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "page.pth").write_text("<!DOCTYPE html>")
    (tmp_path / "empty.pth").touch()
    (tmp_path / "config.json").write_text("{}")
    causes = {
        "whole pickled model": ["whole.pt", "old.pt", "inside.pt"],
        "TorchScript program": ["script.pt"],
        "no state dict": ["adam.pt"],
        "is damaged": ["cut.pt", "cut.safetensors", "page.pth", "empty.pth"],
        "git lfs pull": ["lfs.safetensors"],
        "no index of shards": ["config.json"],
        "No such file": ["absent.pt"],
        "has no model.safetensors": ["."],
    }
    for cause, names in causes.items():
        for name in names:
            with pytest.raises(InputError, match=cause):
                read_entries(tmp_path / name)


@pytest.mark.slow
def test_what_transformers_renames_on_saving_is_translated(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 16}

    def vit(labels):
        config = transformers.ViTConfig(num_hidden_layers=2, num_labels=labels, **sizes)
        return transformers.ViTForImageClassification(config)

    saved = vit(3)
    saved.save_pretrained(tmp_path, max_shard_size="10KB")
    entries = read_entries(tmp_path)
    model = holder(net=vit(3))
    state, _ = choose(translate(entries, model), shapes_of(model), "vit")
    assert_same(state, under("net.", saved.state_dict()))

    model = vit(5)
    state, _ = choose(translate(entries, model), shapes_of(model), "vit")
    misfits = {key for key, shape in shapes_of(model).items() if state[key].shape != shape}
    assert misfits == {"classifier.weight", "classifier.bias"}


def test_the_user_chooses_among_accelerates_models(tmp_path):
    save_file(A, tmp_path / "model.safetensors")
    save_file(B, tmp_path / "model_1.safetensors")

    def loaded(entry):
        load_weights(model := net(), read_weights_here(tmp_path), entry)
        return model.state_dict()

    with pytest.raises(InputError, match="more than one way") as error:
        loaded(None)
    for entries in options_in(error.value), ["model", "model_1"]:
        for entry, expected in zip(entries, (A, B), strict=True):
            assert_same(loaded(entry), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_remedy_for_a_distributed_checkpoint_works(tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save({"app": {"model": A}}, checkpoint_id=tmp_path / "my save")
    with pytest.raises(InputError, match="dcp_to_torch") as error:
        read_weights_here(tmp_path / "my save")
    command = shlex.split(str(error.value).rpartition(": python")[2])
    support.Process(sys.executable, *command, cwd=tmp_path).ok()
    load_weights(model := net(), read_weights_here(tmp_path / "weights.pt"))
    assert_same(model.state_dict(), A)
