"""Every case equals its plain loop, or gets one plain message."""

import json
import re
from pathlib import Path

import inprocess
import pytest
from differential import judged
from differential.judged import CASES, plain_loop
from engine.toys import checkpoints, column

import support
from muster.engine import InputError
from muster.engine.checkpoint.loading import load_weights
from muster.engine.checkpoint.weights import read_weights_here
from support import result

HERE = Path(__file__).parent
# Each way's overrides, and the replicas and passes of the plain loop that it must equal.
WAYS = {
    "plain": ((), 1, 1),
    "micro-batches": (("train.micro_batch_size=4",), 1, 4),
    "exact": (("train.exact=true", "train.exact_lanes=4"), 4, 1),
    "ranks": ((), 2, 1),
    "ranks, micro-batches": (("train.micro_batch_size=4",), 2, 2),
    "fsdp": (("train.strategy=fsdp",), 2, 1),
}
ONE_RANK = list(WAYS)[:3]


def config_of(case, *overrides):
    file = HERE / "task" / "judged.yaml"
    return inprocess.config_of(file, f"case={case}", *CASES[case].overrides, *overrides)


def error_of_stored(case, path):
    net = judged.model(case)
    net.train()
    load_weights(net, read_weights_here(path))
    net.eval()
    return judged.error_of(net)


def assert_right(folder, case, way):
    """Its evaluations, its final weights and an earlier checkpoint all give the judge's errors."""
    _, replicas, passes = WAYS[way]
    errors = plain_loop(case, replicas, passes)
    assert column(folder, "eval/error") == pytest.approx(errors, abs=1e-9)
    assert error_of_stored(case, folder) == pytest.approx(errors[-1], abs=1e-9)
    last = folder / "checkpoints" / "step_00000012"
    assert error_of_stored(case, last) == pytest.approx(errors[-1], abs=1e-9)


@pytest.mark.parametrize("way", ONE_RANK)
@pytest.mark.parametrize("case", CASES)
def test_on_one_rank_stopped_and_continued(tmp_path, monkeypatch, case, way):
    config = config_of(case, *WAYS[way][0])
    if way in CASES[case].refused:
        with pytest.raises(InputError, match=CASES[case].words):
            inprocess.train(tmp_path, config)
        return
    monkeypatch.setenv("STOP", "1")
    inprocess.train(tmp_path, config)
    assert checkpoints(tmp_path) == [judged.STOP]
    inprocess.train(tmp_path, config)
    assert_right(tmp_path, case, way)


@pytest.mark.parametrize("case", ["Merging", "LoraLayer", "TwoModes", "Teacher", "Thawing"])
@pytest.mark.parametrize("stop", [3, 6, 8])
def test_it_continues_to_the_same_bits_from_around_an_evaluation(tmp_path, monkeypatch, case, stop):
    config = config_of(case, "train.checkpoint_every=3")
    whole = inprocess.train(tmp_path / "whole", config)
    monkeypatch.setenv("STOP", "1")
    monkeypatch.setattr(judged, "STOP", stop)
    cut = inprocess.train(tmp_path / "cut", config)
    if stop == 8:  # As after a kill: the checkpoint is older than the evaluation's row.
        (cut.checkpoints / "step_00000008").rename(cut.checkpoints / "lost")
        monkeypatch.delenv("STOP")
    inprocess.train(cut.path, config)
    assert support.weights(cut.path) == support.weights(whole.path)


def test_merging_layers_keep_checkpoints_small(tmp_path):
    run = inprocess.train(tmp_path, config_of("LoraLayer"))
    state = json.loads((run.checkpoints / "step_00000012" / "state.json").read_text())
    assert state["state"]["frozen"] == ["trunk.2.weight", "trunk.2.bias"]


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    """Each case's folder in a way that has two ranks. It stops, and another start continues it."""
    folders = {}

    def run(way):
        for overrides in {kind.overrides for kind in CASES.values()}:
            cases = [case for case, kind in CASES.items() if kind.overrides == overrides]
            top = tmp_path_factory.mktemp("sweep")
            command = support.ROOT / "train.py", "--config-dir", HERE, "-m", "task=judged"
            command += (
                *overrides,
                *WAYS[way][0],
                f"case={','.join(cases)}",
                f"hydra.sweep.dir={top}",
            )
            env = {"PYTHONPATH": f"{support.ROOT}:{HERE.parent}"}
            for stop in ("1", ""):
                process = support.Process(*command, *support.local(2), env=env | {"STOP": stop})
                process.wait(1200)
            folders.update({(way, case): top / str(number) for number, case in enumerate(cases)})

    def folder_of(way, case):
        if (way, case) not in folders:
            run(way)
        return folders[way, case]

    return folder_of


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=pytest.mark.xdist_group(way[-4:])) for way in list(WAYS)[3:]]
)
def test_on_two_ranks_stopped_and_continued(sweeps, way, case):
    folder = sweeps(way, case)
    cause = result(folder).get("cause")
    if way in CASES[case].refused:
        assert re.search(CASES[case].words, cause) and " raised " not in cause
    else:
        assert result(folder)["status"] == "completed", cause
        assert len(result(folder)["starts"]) == 2
        assert_right(folder, case, way)
