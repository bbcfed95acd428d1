"""Which tokens a corpus has: its documents' beginnings, its tables and its long lines."""

import os

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from muster.data import DataError, documents
from muster.data.formats.shard import File
from muster.data.tokens import Corpus
from muster.tasks.language_model import LanguageModel

BEGIN, END, A, B = range(4)


@pytest.fixture
def tokenizer():
    """It begins each text with BOS, as Llama's does."""
    words = Tokenizer(models.WordLevel({"<s>": BEGIN, "</s>": END, "a": A, "b": B}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BEGIN)])
    return PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")


def texts_of(file):
    return [piece.text for piece in documents.read_pieces(File(file), "text", "utf-8")]


def test_documents_begin_as_the_tokenizer_begins_them(tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text('{"text": "a b"}\n{"text": "b"}\n')
    tokens = Corpus(tmp_path / "a.jsonl").tokenize(tokenizer)
    assert tokens.read().tolist() == [BEGIN, A, B, END, BEGIN, B]


def test_a_stored_run_keeps_the_tokens_that_it_began_with(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("a b b")
    task = LanguageModel("unused", eval_text=str(tmp_path / "a.txt"))
    task.encoder = tokenizer
    task.load_state_dict({})
    assert task.eval_data()[0].tolist() == [A, B, B]


def test_the_evaluation_file_is_left_out_of_a_glob(tmp_path, tokenizer):
    (tmp_path / "train.txt").write_text("a a")
    (tmp_path / "val.txt").write_text("b b")
    task = LanguageModel("unused", f"{tmp_path}/*.txt", str(tmp_path / "val.txt"))
    task.encoder = tokenizer
    assert task.train_data()[0].tolist() == [BEGIN, A, A]
    assert task.eval_data()[0].tolist() == [BEGIN, B, B]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,"one, ""two""\nthree"\n2,four\n'),
        ("a.csv", '\ufefftext;id\r\n"one, ""two""\r\nthree";1\r\n\r\nfour;2'),
        ("a.tsv", 'id\ttext\n1\t"one, ""two""\nthree"\n2\tfour\n'),
    ],
)
def test_a_table_gives_its_column(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert texts_of(tmp_path / name) == ['one, "two"\nthree', "four"]


@pytest.mark.parametrize(
    ("content", "words"),
    [("id,body\n1,one\n", "no field 'text'"), ("id,text\n1,one, two\n", "line 2: it has 3 cells")],
)
def test_a_table_that_is_unclear_is_named(tmp_path, content, words):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(DataError, match=words):
        texts_of(tmp_path / "a.csv")


@pytest.mark.parametrize("word", ["ab ", "ab"])
def test_one_long_line_comes_in_pieces(tmp_path, word):
    text = word * 2 * documents.PIECE_LENGTH + "end"
    (tmp_path / "a.txt").write_text(text)
    pieces = texts_of(tmp_path / "a.txt")
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= 2 * documents.PIECE_LENGTH


def test_a_file_that_is_touched_keeps_its_tokens(tmp_path, tokenizer):
    file = tmp_path / "a.txt"
    file.write_text("a b")
    (part,) = Corpus(file).tokenize(tokenizer).parts
    written = part.stat().st_ino
    file.chmod(0o600)
    os.utime(file, (1, 1))
    assert Corpus(file).tokenize(tokenizer).parts == [part]
    assert part.stat().st_ino == written
