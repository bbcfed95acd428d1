"""The language_model task: with a tiny model made here, and with distilgpt2."""

import gzip
import json
import math
import re
import sys
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest
import torch
from engine.toys import assert_close, assert_identical, checkpoints, tensors
from hypothesis import given
from hypothesis import strategies as st

import support
from muster.data import documents
from muster.data.formats.shard import File
from muster.engine import InputError
from muster.tasks.language_model import LanguageModel, causal_lm, from_pretrained
from support import local, result, wait_until

TEXT = "".join(
    f"Ship {n} left Århus at {n % 12 + 1} o'clock with {n * 7 % 31} crates of café beans.\n"
    for n in range(60)
).strip()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder with a GPT-2 of two small layers, whose tokens are bytes."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    folder = tmp_path_factory.mktemp("tiny")
    letters = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    GPT2Tokenizer({letter: n for n, letter in enumerate(letters)}, []).save_pretrained(folder)
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"vocab_size": 257, "n_positions": 128, "n_embd": 16, "n_layer": 2, "n_head": 2}
    torch.manual_seed(0)
    config = GPT2Config(**sizes, **quiet, bos_token_id=256, eos_token_id=256)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "my text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "my text.txt"


def train(folder, ranks, file, *overrides):
    chosen = [] if "experiment=lora" in overrides else ["task=language_model"]
    overrides = *chosen, *local(ranks), f"data.text='{file}'", *overrides
    return support.train(folder, *overrides)


def reference_loss(model, tokens, context):
    """transformers' own loss, one window at a time with no padding."""
    tokens = torch.from_numpy(tokens.read())
    windows = [tokens[None, n : n + context + 1] for n in range(0, len(tokens) - 1, context)]
    with torch.no_grad():
        sums = [model.eval()(one, labels=one).loss * (one.numel() - 1) for one in windows]
    return sum(sums).item() / (len(tokens) - 1)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode() + b"\r\n\r\n", "utf-8"),
        (TEXT.replace("\n", "\r").encode(), "utf-8"),
        (unicodedata.normalize("NFD", TEXT).encode(), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        (TEXT.encode("cp1252"), "cp1252"),
    ],
    ids=["mark", "Windows", "old Mac", "decomposed", "UTF-16", "ANSI"],
)
def test_a_file_as_users_save_it_reads_alike(file, content, encoding):
    file.write_bytes(content)
    assert list(documents.read_pieces(File(file), "text", encoding)) == [(TEXT, True)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT.encode("utf-16"), "data.encoding"),
        (TEXT.encode("cp1252"), "byte 0xc5 in position 12.*data.encoding"),
        ("plain".encode("utf-16-le"), "data.encoding"),
        (b" \r\n", "holds no text"),
        (None, "No such file"),
    ],
    ids=["UTF-16", "ANSI", "UTF-16 with no mark", "blank", "missing"],
)
def test_a_file_that_cannot_be_read_is_named(file, content, words):
    file.write_bytes(content) if content else file.unlink()
    with pytest.raises(InputError, match=f"my text.txt.*{words}"):
        LanguageModel("unused", str(file)).train_data()


@pytest.mark.parametrize(
    ("module", "lora", "extra"), [("transformers", None, "hf"), ("peft", {"r": 2}, "lora")]
)
def test_a_missing_extra_is_named_with_its_command(monkeypatch, module, lora, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=re.escape(f'pip install -e ".[{extra}]"')):
        causal_lm("unused", lora)


def test_every_token_is_a_target_once_and_weighs_the_same(tiny, file):
    task, model = LanguageModel(tiny, str(file), context=50, held_out=0.1), causal_lm(tiny).eval()
    size = len(TEXT.encode())
    assert [len(part[""]) for part in task.parts] == [size - round(size / 10), round(size / 10)]
    data = task.eval_data()
    batch = task.collate([data[index] for index in range(len(data))])
    assert batch[1][batch[1] >= 0].tolist() == data.tokens[1:].read().tolist()
    expected = reference_loss(model, data.tokens, 50)
    total, count = task.loss(model, batch)
    assert (total / count).item() == pytest.approx(expected, rel=1e-6)
    metrics = task.score(task.predict(model, batch), data)
    assert metrics["perplexity"] == pytest.approx(math.exp(expected), rel=1e-5)


def test_a_long_text_loses_nothing_between_its_pieces(tiny, file, cache):
    text = "\n".join([TEXT] * 300)
    file.write_text(text, "utf-8")
    tokens = LanguageModel(tiny, str(file), eval_text=str(file)).train_data().tokens
    assert len(tokens.parts) == 2
    assert from_pretrained("AutoTokenizer", tiny).decode(tokens.read().tolist()) == text


@given(st.text("ab \n", max_size=60))
def test_pieces_are_cut_where_they_would_be_in_the_whole_text(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "pieces.txt"
    file.write_text(text)
    piece = re.compile(r"(?s).{1,5}[^\n]*")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "PIECE_LENGTH", 5)
        patch.setattr(documents, "PIECE", piece)
        pieces = list(documents.read_pieces(File(file), "text", "utf-8"))
    assert [one.text for one in pieces] == piece.findall(text.strip())


def write_corpus(folder):
    """Seven documents, in every format."""
    texts = TEXT.splitlines()[:7]
    lines = [json.dumps({"id": 1, "text": text}).encode() + b"\r\n" for text in texts]
    folder.mkdir()
    (folder / "a.txt").write_text(texts[0] + "\n")
    (folder / "b.txt.gz").write_bytes(gzip.compress(texts[1].encode()))
    (folder / "c.jsonl").write_bytes(b"\xef\xbb\xbf" + lines[2] + b'\n{"text": ""}\n' + lines[3])
    (folder / "d.json.gz").write_bytes(gzip.compress(lines[4]))
    (folder / "e.txt").touch()
    table = pyarrow.table({"id": [1, 2, 3], "text": [texts[5], None, texts[6]]})
    pyarrow.parquet.write_table(table, folder / "f.parquet", row_group_size=1)
    return texts


def test_a_corpus_is_its_documents_with_an_end_of_text_token_between(tmp_path, tiny, cache):
    texts = write_corpus(tmp_path / "corpus")
    tokenizer = from_pretrained("AutoTokenizer", tiny)

    def text():
        data = LanguageModel(tiny, eval_text=f"{tmp_path}/corpus/*", context=50).eval_data()
        return tokenizer.decode([data[0][0], *(token for window in data for token in window[1:])])

    def entries():
        return {path: path.stat().st_mtime_ns for path in cache.glob("tokens/*") if path.is_file()}

    assert text() == "<|endoftext|>".join(texts)
    before = entries()
    (tmp_path / "corpus" / "a.txt").write_text("Edited")
    assert text() == "<|endoftext|>".join(["Edited", *texts[1:]])
    assert before.items() <= entries().items()
    assert len(entries()) == len(before) + 2  # that file's count, and its tokens


def test_a_tokenizer_that_was_saved_over_does_not_meet_its_old_tokens(tmp_path, tiny, file):
    tokenizer = from_pretrained("AutoTokenizer", tiny)
    for word in ("Ship", "crates"):
        tokenizer.add_tokens([word])
        tokenizer.save_pretrained(tmp_path / "own")
        data = LanguageModel(str(tmp_path / "own"), eval_text=str(file)).eval_data()
        assert data.tokens.read().tolist() == tokenizer.encode(TEXT, add_special_tokens=False)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', r"line 2 has no field 'text'.*data\.field"),
        ("a.jsonl", b'{"text": 7}', "line 1: its text is 7, not text"),
        ("a.jsonl.gz", gzip.compress(b'\n{"text": "a'), "line 2 is not valid JSON"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-9], "is cut off"),
        ("a.txt.gz", b"plain", "is cut off or damaged"),
        ("a.jsonl.zst", b"(\xb5/\xfd....", "is cut off"),
        ("a.parquet", b"PAR1....", "is cut off"),
    ],
    ids=["no field", "no text", "bad line", "cut gzip", "no gzip", "zstd", "cut Parquet"],
)
def test_a_bad_file_of_a_corpus_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name},? {words}"):
        LanguageModel("unused", str(tmp_path / name)).train_data()


@pytest.mark.slow
def test_corpora_with_weights_give_the_same_bits_on_any_ranks(tmp_path, tiny, file):
    write_corpus(tmp_path / "corpus")
    options = [
        "task=language_model",
        f"model.name={tiny}",
        f"data.text={{web: '{tmp_path}/corpus/*', book: '{file}'}}",
        "data.weights={web: 3, book: 1}",
        "task.context=20",
        "train.max_steps=6",
        "train.exact=true",
    ]
    process = support.train(tmp_path / "two", *local(2), *options).ok()
    assert re.search(r"web: 75.0% of the mixture, 1.\d\d epochs", process.stdout)
    process = support.train(tmp_path / "one", *local(1), *options).ok()
    assert "Tokenizing" not in process.output
    assert_identical(tmp_path / "one", tmp_path / "two")
    metrics = result(tmp_path / "one")["metrics"]
    assert metrics["tokens"] == metrics["web/tokens"] + metrics["book/tokens"]
    assert metrics["book/tokens"] == round(len(TEXT.encode()) * 0.05) - 1


def test_a_folder_with_no_tokenizer_is_named(tmp_path, tiny, file):
    causal_lm(tiny).save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match="Name one with task"):
        LanguageModel(str(tmp_path / "bare"), str(file)).train_data()


def test_a_context_that_the_model_cannot_take_is_refused(tiny):
    with pytest.raises(InputError, match="takes 128 at most"):
        LanguageModel(tiny, context=129).build_model(lambda: causal_lm(tiny))


@pytest.mark.slow
def test_fsdp_learns_what_one_rank_does(tmp_path, tiny, file):
    options = f"model.name={tiny}", "task.context=50", "optim.lr=1e-2", "train.log_every=1"
    options += "train.epochs=2", "+optim.eps=1e-4"  # Adam would blow up the keys' zero gradient.
    sharded = "train.strategy=fsdp", "train.activation_checkpointing=true", "train.workers=1"
    train(tmp_path / "alone", 1, file, *options).ok()
    process = train(tmp_path / "sharded", 3, file, *options, *sharded).ok()
    assert_close(tmp_path / "sharded", tmp_path / "alone", 1e-3)
    assert result(tmp_path / "sharded")["metrics"]["perplexity"] < 100
    assert not process.stderr


@pytest.mark.slow
def test_distilgpt2_under_fsdp(tmp_path, file):
    run, model = tmp_path / "run", causal_lm("distilbert/distilgpt2")
    held_out = LanguageModel("distilbert/distilgpt2", str(file)).eval_data().tokens
    before = reference_loss(model, held_out, 32)
    options = "task.context=32", "train.max_steps=3", "train.batch_size=4", "schedule=constant"
    train(run, 2, file, *options, "train.strategy=fsdp").ok(900)
    model.load_state_dict(tensors(run))
    after = result(run)["metrics"]["loss"]
    assert after == pytest.approx(reference_loss(model, held_out, 32), rel=1e-5)
    assert after < before - 0.2


@pytest.mark.slow
def test_lora_on_distilgpt2_across_a_kill(tmp_path, file):
    options = "experiment=lora", "task.context=32", "train.max_steps=12", "train.batch_size=2"
    options += "train.checkpoint_every=2", "schedule=constant"
    whole, run = tmp_path / "whole", tmp_path / "run"
    process = train(run, 1, file, *options)
    wait_until(lambda: checkpoints(run) or process.code is not None, 600)
    process.kill()
    assert "147,456 parameters" in train(run, 1, file, *options).ok(900).stdout
    train(whole, 1, file, *options).ok(900)
    assert_identical(run, whole)
    assert (run / "checkpoints" / "best" / "rank0.safetensors").stat().st_size < 2e6

    support.muster("export", run, tmp_path / "merged").ok(900)
    held_out = LanguageModel(str(tmp_path / "merged"), str(file)).eval_data().tokens
    after = reference_loss(causal_lm(str(tmp_path / "merged")), held_out, 32)
    assert after == pytest.approx(result(run)["metrics"]["loss"], rel=1e-4)
    assert after < reference_loss(causal_lm("distilbert/distilgpt2"), held_out, 32) - 0.1
