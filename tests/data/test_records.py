"""Records: files as people have them, and what is refused."""

import gzip
import os
import pickle
import shutil
import sys
import tarfile

import psutil
import pyarrow
import pyarrow.parquet
import pytest
from data.shards import FORMATS, number, write_shard, write_shards, write_tar

from muster.data import DataError, Records
from muster.data.formats import jsonl
from muster.engine import InputError
from muster.engine.reading.identity import identify, require_unchanged


@pytest.mark.parametrize("kind", FORMATS)
def test_every_record_stands_in_file_order(tmp_path, kind):
    files = write_shards(tmp_path / "data", kind, [0, 600, 1, 0, 256])
    (tmp_path / "data" / f"9.{kind}").touch()
    records = Records(files, number)
    assert list(records) == list(range(857))
    assert records[-857] == 0
    assert list(pickle.loads(pickle.dumps(records))) == list(range(857))
    place = {"tar": "record 300", "jsonl": "line 301", "parquet": "row 300"}[kind]
    assert records.where(300) == f"{tmp_path}/data/0001.{kind}, {place}"


@pytest.mark.parametrize("kind", FORMATS)
def test_a_record_that_decode_changes_is_whole_the_next_time(tmp_path, kind):
    records = Records(write_shards(tmp_path, kind, [3]), lambda record: int(record.pop("n")))
    assert [records[1], records[1]] == [1, 1]


def test_a_parquet_row_is_what_pyarrow_gives_and_is_new_each_time(tmp_path):
    rows = [
        {"n": 1, "x": 0.5, "text": "é", "image": {"bytes": b"\0"}, "ids": [1, 2]},
        {"n": None, "x": None, "text": None, "image": None, "ids": []},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    records = Records(tmp_path / "a.parquet")
    records[0]["ids"].clear()
    assert list(records) == rows


def test_a_list_keeps_its_order_and_a_name_may_look_like_a_glob(tmp_path):
    files = [write_shard(tmp_path / name, [n]) for n, name in enumerate(["b[1].tar", "a.jsonl"])]
    assert list(Records(files, number)) == [0, 1]
    assert list(Records(set(files), number)) == [1, 0]


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_members_join_by_webdatasets_convention(tmp_path, form, caplog):
    folder = tarfile.TarInfo("./v1.2")
    folder.type = tarfile.DIRTYPE
    link = tarfile.TarInfo("./v1.2/link.jpg")
    link.type = tarfile.SYMTYPE
    link.linkname = "a.JPG"
    long = "./v1.2/" + "é" * 120
    members = [
        folder,
        ("./v1.2/._a.JPG", b"from macOS"),
        ("./v1.2/a.JPG", b"picture"),
        ("./v1.2/a.seg.png", b""),
        (f"{long}.jpg", b"long"),
        ("./README", b"x" * 100_000),
        link,
        ("./v1.2/a.cls", b"3"),
    ]
    assert list(Records(write_tar(tmp_path / "a.tar", members, format=form))) == [
        {"__key__": "./v1.2/a", "jpg": b"picture", "seg.png": b"", "cls": b"3"},
        {"__key__": long, "jpg": b"long"},
    ]
    assert "left out: ./README, ./v1.2/link.jpg" in caplog.text


def test_a_tar_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = write_tar(tmp_path / "whole.tar", [(f"{n}.txt", b"x" * 600) for n in range(3)])
    for size in [*range(256, 9 * 512 + 1, 256), 1, 9 * 512 + 511]:
        (tmp_path / "cut.tar").write_bytes(whole.read_bytes()[:size])
        with pytest.raises(DataError, match=r"cut\.tar is cut off .*(at its start|at byte)"):
            Records(tmp_path / "cut.tar")


def test_nothing_is_lost_behind_a_damaged_header_or_an_early_end(tmp_path):
    content = write_shard(tmp_path / "a.tar", range(3)).read_bytes()
    for damaged in (content[:1024] + b"?" + content[1025:], content + content):
        (tmp_path / "a.tar").write_bytes(damaged)
        with pytest.raises(DataError, match=r"damaged in or after \d\.n, at byte"):
            Records(tmp_path / "a.tar")


LINES = ['{"n": "a\u2028b\x85c"}', "[1]", "null", '"é"']
VALUES = [{"n": "a\u2028b\x85c"}, [1], None, "é"]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\ufeff\n" + "\n \t\n\r\n".join(LINES) + "\n\n",
        "\r".join(LINES),
    ],
    ids=["no last newline", "Windows", "blank lines", "old Mac"],
)
def test_json_lines_read_alike_wherever_the_parts_meet(tmp_path, monkeypatch, text):
    for part_bytes in (1, 2, 7, 20, 1000):
        monkeypatch.setattr(jsonl, "PART_BYTES", part_bytes)
        (tmp_path / f"{part_bytes}.jsonl").write_bytes(text.encode())
        assert list(Records(tmp_path / f"{part_bytes}.jsonl")) == VALUES


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'1\n\n2\n{"n": ', ", line 4 is not valid JSON"),
        ("a.jsonl", b'1\n"\xe9"\n', ", line 2 is not UTF-8"),
        ("a.jsonl", "1\n2\n".encode("utf-16"), ", line 1 .*Save the file as UTF-8"),
        ("a.tar", gzip.compress(bytes(10240)), " is compressed.*add the ending"),
        ("a.parquet", b"PAR1" + bytes(99), " is cut off or damaged in its footer"),
        ("a.xlsx", b"n\n1\n", " is no .tar, .jsonl, .json, .csv, .tsv or .parquet file"),
    ],
    ids=["cut", "cp1252", "UTF-16", "gzip in disguise", "cut Parquet", "Excel"],
)
def test_a_bad_file_is_named_with_the_place(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=name + words):
        Records(tmp_path / name)


def test_no_file_is_no_empty_dataset(tmp_path):
    for files, words in [(tmp_path / "*.tar", "No such"), (tmp_path, "is a folder"), ([], "empty")]:
        with pytest.raises(DataError, match=words):
            Records(files)


def test_a_damaged_row_group_is_named(tmp_path):
    path = write_shard(tmp_path / "a.parquet", range(100))
    start = pyarrow.parquet.read_metadata(path).row_group(1).column(0).data_page_offset
    content = path.read_bytes()
    path.write_bytes(content[:start] + b"\xff" * 20 + content[start + 20 :])
    with pytest.raises(DataError, match=r"a\.parquet is cut off or damaged in row group 1"):
        Records(path)[70]


def test_a_record_past_the_limit_is_refused(tmp_path):
    texts = ["a"] * 20 + ["b" * 2000]
    write_tar(tmp_path / "a.tar", [("0.a", b"a"), ("1.a", b"a" * 600), ("1.b", b"b" * 600)])
    (tmp_path / "a.jsonl").write_text("".join(f'"{text}"\n' for text in texts))
    pyarrow.parquet.write_table(pyarrow.table({"n": texts}), tmp_path / "a.parquet")
    for kind, place in zip(FORMATS, ["1.b", "line 21", "row 20"], strict=True):
        assert list(Records(tmp_path / f"a.{kind}"))
        with pytest.raises(DataError, match=f"{kind}, {place} is larger than the limit of 1,000"):
            list(Records(tmp_path / f"a.{kind}", max_record_bytes=1000))


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    write_shard(tmp_path / "a.parquet", [1])
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r"pip install -e \".\[parquet\]\""):
        Records(tmp_path / "a.parquet")


@pytest.mark.parametrize("kind", FORMATS)
def test_no_file_stays_open(tmp_path, kind):
    files = write_shards(tmp_path / "data", kind, [2] * 20)
    before = psutil.Process().num_fds()
    records = Records(files, number)
    assert sum(records) == sum(range(40))
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize("kind", FORMATS)
def test_a_resume_names_a_changed_shard_and_takes_a_copied_one(tmp_path, kind):
    saved = identify(Records(write_shards(tmp_path / "data", kind, [4, 4, 4])))
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copy)

    def resume():
        require_unchanged(identify(Records(copy / "*")), saved)

    resume()
    before = (copy / f"0001.{kind}").stat()
    edited = write_shard(copy / f"0001.{kind}", [4, 6, 5, 7])
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert edited.stat().st_size == before.st_size
    with pytest.raises(InputError, match=rf"Changed or new: {edited}\. Restore"):
        resume()
    edited.unlink()
    with pytest.raises(InputError, match=rf"Missing: \S*0001.{kind}\. Restore"):
        resume()
    write_shard(copy / f"0003.{kind}", range(4, 8))
    with pytest.raises(InputError, match="In another order"):
        resume()


def test_a_shard_that_changes_while_in_use_is_named(tmp_path):
    records = Records(write_shards(tmp_path, "jsonl", [4]))
    write_shard(tmp_path / "0000.jsonl", range(10, 14))
    with pytest.raises(DataError, match=r"0000\.jsonl has changed while in use"):
        records[0]


def test_a_key_that_comes_back_is_another_record_as_in_webdataset(tmp_path):
    names = "a.txt", "a.cls", "b.txt", "b.cls", "a.txt", "a.cls"
    tar = write_tar(tmp_path / "a.tar", [(name, b"%d" % n) for n, name in enumerate(names)])
    pairs = [(record["txt"], record["cls"]) for record in Records(tar)]
    assert pairs == [(b"0", b"1"), (b"2", b"3"), (b"4", b"5")]
