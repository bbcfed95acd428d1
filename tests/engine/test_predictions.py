"""Arrays in predictions: as lists by default, and as themselves for a task that asks."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from pycocotools import mask

from muster.engine import InputError
from muster.engine.predictions import Collector, decode, read_predictions, write_predictions
from muster.runs.journal import ARRAYS_NAME, Journal

ARRAYS = [
    torch.tensor([True, False, True]),
    torch.arange(6.0, requires_grad=True).view(2, 3).t(),
    torch.tensor([1.5, float("nan")], dtype=torch.bfloat16),
    torch.arange(6)[::2][:1],
    torch.ones(1, dtype=torch.int8).expand(5),
    torch.tensor([1 + 2j]).conj(),
    torch.zeros(0, 4),
    np.arange(3, dtype=np.uint8),
    np.arange(6, dtype=">i4").reshape(2, 3).T,
    np.zeros((2, 0)),
]


def encoded(predictions, keep_arrays=True):
    collector = Collector(keep_arrays)
    collector.extend(predictions)
    return collector.finish()


def test_arrays_keep_their_kind_and_bits_in_memory_and_in_files(tmp_path):
    plain = {"one": torch.tensor(2), "other": np.float32(0.5), "names": np.array(["a"])}
    predictions = [{"deep": {"list": ARRAYS}}, plain]
    write_predictions(tmp_path, predictions, keep_arrays=True)
    for first, second in (decode(encoded(predictions)), read_predictions(tmp_path)):
        assert json.dumps(second) == '{"one": 2, "other": 0.5, "names": ["a"]}'
        for found, given in zip(first["deep"]["list"], ARRAYS, strict=True):
            assert (type(found), found.dtype, found.shape) == (
                type(given),
                given.dtype,
                given.shape,
            )
            assert str(found.tolist()) == str(given.tolist())


def test_by_default_arrays_become_lists(tmp_path):
    predictions = [{"a": torch.ones(2), "b": np.eye(1), "$array": "a key like any other"}]
    expected = {"a": [1.0, 1.0], "b": [[1.0]], "$array": "a key like any other"}
    assert decode(encoded(predictions, keep_arrays=False)) == [expected]
    write_predictions(tmp_path, predictions, keep_arrays=False)
    assert [path.name for path in tmp_path.iterdir()] == ["predictions.jsonl"]
    assert (tmp_path / "predictions.jsonl").read_text() == json.dumps(expected) + "\n"


def test_arrays_are_held_once_from_the_journal_to_the_file(tmp_path):
    batch = torch.ones(50, 768)
    tracemalloc.start()
    journal = Journal(tmp_path, "weights", keep_arrays=True)
    done = journal.open(2000)
    for unit in range(40):
        journal.add(unit, encoded([{"embedding": row} for row in batch]))
    predictions = [one for unit in range(40) for one in decode(done.pop(unit))]
    write_predictions(tmp_path, predictions, keep_arrays=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    journal.discard()
    assert 1 < peak / (40 * batch.nbytes) < 1.3
    assert (tmp_path / "predictions.bin").stat().st_size == 40 * batch.nbytes


def test_a_batch_whose_arrays_were_lost_is_done_again(tmp_path):
    def reopen():
        journal = Journal(tmp_path, "weights", keep_arrays=True)
        return journal, journal.open(4)

    journal, _ = reopen()
    for unit in range(4):
        journal.add(unit, encoded([{"a": np.full(4, unit + 1, np.uint8)}]))
    content = (tmp_path / ARRAYS_NAME).read_bytes()
    (tmp_path / ARRAYS_NAME).write_bytes(content[:4] + bytes(4) + content[8:-1])
    journal, done = reopen()
    assert sorted(done) == [0, 2]
    journal.add(3, encoded([{"a": np.full(4, 4, np.uint8)}]))
    _, done = reopen()
    assert {unit: decode(done[unit])[0]["a"].sum() for unit in done} == {0: 4, 2: 12, 3: 16}
    assert not Journal(tmp_path, "weights").open(4)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"a": 1}\n'.encode("utf-16"), "Save it as UTF-8"),
        ('{}\n{"a": "é"}'.encode("cp1252"), "line 2 is not UTF-8"),
        (b'\xef\xbb\xbf{}\r\n\r\n{"a"', "line 3 is not JSON"),
        (
            b'{"a": {"$array": "numpy", "dtype": "<f4", "shape": [2], "offset": 0}}',
            "line 1 refers to an array that .*mine.bin does not hold",
        ),
    ],
    ids=["UTF-16", "cp1252", "cut off", "no arrays"],
)
def test_a_bad_file_of_predictions_is_named(tmp_path, content, words):
    (tmp_path / "mine.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=words):
        read_predictions(tmp_path / "mine.jsonl")


def test_a_mask_of_pycocotools_is_taken_with_its_bytes():
    rle = mask.encode(np.asfortranarray(np.eye(4, dtype=np.uint8)))
    assert isinstance(rle["counts"], bytes)
    (stored,) = decode(encoded([{"segmentation": rle}], keep_arrays=False))
    assert (mask.decode(stored["segmentation"]) == np.eye(4)).all()
