"""Records from the files that cannot seek, and from the names that a shell would expand."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import tarfile

import pyarrow.parquet
import pytest

import support
from muster.data import DataError, Records
from muster.data.formats import reading
from muster.data.tokens import Corpus

ROWS = [{"n": str(n), "text": f'a "{n}",\né'} for n in range(600)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def table(delimiter, ending="\r\n"):
    rows = [f'{row["n"]}{delimiter}"{row["text"].replace(chr(34), chr(34) * 2)}"' for row in ROWS]
    return ending.join([f"n{delimiter}text", *rows, ""])


FILES = {
    "a.json": json.dumps(ROWS, indent=1).encode(),
    "lines.json": LINES,
    "wide.json": json.dumps(ROWS).encode("utf-16"),
    "a.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "a.jsonl.gz": gzip.compress(LINES[:100]) + gzip.compress(LINES[100:]),
    "a.jsonl.zst": reading.zstd.compress(LINES),
    "a.jsonl.bz2": bz2.compress(LINES),
    "A.JSONL.XZ": lzma.compress(LINES),
    "a.csv": table(",").encode("utf-8-sig"),
    "excel.csv": table(";").encode(),
    "a.tsv.gz": gzip.compress(table("\t", "\n").encode()),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("name", FILES)
def test_each_gives_the_same_records(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert list(Records(tmp_path / name)) == ROWS
    assert Corpus(tmp_path / name).documents == len(ROWS)


def test_a_records_place_is_that_in_the_users_file(tmp_path):
    for name, place in ("a.json", "entry 301"), ("a.jsonl.gz", "line 301"), ("a.csv", "line 602"):
        (tmp_path / name).write_bytes(FILES[name])
        assert Records(tmp_path / name).where(300) == f"{tmp_path / name}, {place}"


def test_a_file_is_unpacked_once_and_again_if_its_copy_goes(tmp_path, cache):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        member = tarfile.TarInfo("7.txt")
        member.size = 2
        tar.addfile(member, io.BytesIO(b"hi"))
    Records(tmp_path / "a.tar.gz")
    (copy,) = cache.glob("unpacked/*.plain")
    written = copy.stat().st_mtime_ns
    assert list(Records(tmp_path / "a.tar.gz")) == [{"__key__": "7", "txt": b"hi"}]
    assert copy.stat().st_mtime_ns == written
    copy.unlink()
    assert len(Records(tmp_path / "a.tar.gz")) == 1


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl.gz", FILES["a.jsonl.gz"][:-20], "cut off or damaged"),
        ("a.jsonl.zst", FILES["a.jsonl.zst"][:-20], "cut off or damaged"),
        ("a.jsonl.bz2", b"plain", "cut off or damaged"),
        ("a.jsonl", FILES["a.jsonl.zst"], "add the ending"),
        ("a.json", b'[{"a": 1},\n]', "not valid JSON.*line 2"),
        ("a.csv", b"a,b\n1,2,3\n", "line 2: it has 3 cells"),
        ("a.csv", b"a,a\n1,2\n", "one name"),
        ("a.csv", b"a\n\xe9\n", "not utf-8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=words) as error:
        Records(tmp_path / name)
    assert str(tmp_path / name) in str(error.value)


def test_an_array_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.write(b"[")
        file.truncate(reading.MAX_FILE_BYTES + 1)
    with pytest.raises(DataError, match=r"limit of 2 GiB.*jq"):
        Records(tmp_path / "a.json")


def test_braces_name_each_file_and_miss_none(tmp_path):
    for number in (8, 9, 10, 12):
        (tmp_path / f"s-{number:03d}.jsonl").write_text(f"{number}\n")
    assert list(Records(f"{tmp_path}/s-{{008..010}}.jsonl")) == [8, 9, 10]
    with pytest.raises(DataError, match=r"s-011\.jsonl: No such file"):
        Records(f"{tmp_path}/s-{{008..012}}.jsonl")
    with pytest.raises(DataError, match="Check its numbers"):
        Records("s-{0..99999999999}.jsonl")


def test_parquet_with_nanoseconds_is_read_without_pandas(tmp_path):
    kind = pyarrow.timestamp("ns")
    nested = pyarrow.list_(pyarrow.struct([("at", kind)]))
    columns = {"at": pyarrow.array([1001], kind), "all": pyarrow.array([[{"at": 1001}]], nested)}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    (tmp_path / "pandas.py").write_text("raise ImportError")
    (tmp_path / "read.py").write_text("import muster.data as d\nprint(d.Records('a.parquet')[0])")
    moment = datetime.datetime(1970, 1, 1, microsecond=1)
    process = support.Process(tmp_path / "read.py", cwd=tmp_path, cold=True).ok()
    assert process.stdout.strip() == str({"at": moment, "all": [{"at": moment}]})
