"""From records in each form to the tokens that are learnt."""

import csv
import json
import logging

import pyarrow.parquet
import pytest
from chat import tiny
from chat.tiny import CHATML, turns

from muster.data.chats import read_chat, read_pair
from muster.data.templates import Template
from muster.engine import InputError
from muster.tasks.chat import Chat
from muster.tasks.preference import Preference

SYSTEM = [{"role": "system", "content": "S"}]
SHAREGPT = [{"from": "human", "value": "Q\n\nI"}, {"from": "gpt", "value": "A"}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def template_of(turn, start="", prompt="<|im_start|>assistant\n"):
    loop = f"{{% for m in messages %}}{turn}{{% endfor %}}"
    return f"{start}{loop}{{% if add_generation_prompt %}}{{{{ {prompt!r} }}}}{{% endif %}}"


def in_chatml(content):
    return template_of(f"<|im_start|>{{{{ m.role + '\\n' }}}}{content}<|im_end|>")


def learnt(source, record, **options):
    """For each passage, the text of its learnt tokens."""
    tokenizer = tiny.tokenizer(source, **options)
    template = Template(tokenizer, "2020-02-03")
    encoded = map(template.encode, template.passages(read_chat(record)))
    return [tokenizer.decode([t for t, on in zip(*one, strict=True) if on]) for one in encoded]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": SYSTEM + turns("Q\n\nI", "A"), "prompt": "ignored", "label": False},
        SYSTEM + turns("Q\n\nI", "A"),
        {"conversations": SHAREGPT, "system": "S", "tools": ""},
        {"conversations": json.dumps([{"from": "System", "value": "S"}, *SHAREGPT])},
        {"instruction": "Q", "input": "I", "output": "A", "system": "S", "messages": None},
        {"instruction": "Q", "context": "I", "response": "A", "system": "S"},
        {"prompt": "Q\n\nI", "completion": "A", "system": "S"},
        {"prompt": SYSTEM + turns("Q\n\nI"), "completion": turns("", "A")[1:]},
    ],
)
def test_every_form_gives_the_same_chat(record):
    assert read_chat(record) == (SYSTEM + turns("Q\n\nI", "A"), [2], None)


def test_which_turns_are_learnt():
    four = turns("a", "b", "c", "d")
    assert read_chat(four).trained == [1, 3]
    assert read_chat({"prompt": four[:3], "completion": four[3:]}).trained == [3]
    assert read_chat({"history": [["a", "b"]], "instruction": "c", "output": "d"}) == read_chat(
        four
    )
    assert read_chat([four[0], four[1] | {"weight": 0}, *four[2:]]) == (four, [3], None)
    assert read_chat(turns("a", " ", "c")).trained == []


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": turns("a", "b", "c"), "chosen": "yes", "rejected": "no"},
        {
            "chosen": turns("a", "b", "c", "yes"),
            "rejected": turns("a", "b", "c", "no"),
            "prompt": "a",
        },
        {
            "history": [["a", "b"]],
            "instruction": "c",
            "input": "",
            "chosen": "yes",
            "rejected": "no",
        },
        {
            "conversations": turns("a", "b", "c"),
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
        {
            "input": {"messages": turns("a", "b", "c")},
            "preferred_output": turns("", "yes")[1:],
            "non_preferred_output": turns("", "no")[1:],
        },
        {
            "chosen": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: yes",
            "rejected": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: no",
        },
    ],
)
def test_every_form_gives_the_same_pair(record):
    assert read_pair(record) == tuple((turns("a", "b", "c", x), [3], None) for x in ("yes", "no"))


TAGGED = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
FORGETS = "{{ m.content if loop.last else m.content.split('!')[-1] }}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (CHATML, ["hm!b<|im_end|>\né<|im_end|>\n"]),
        (in_chatml(TAGGED + "{% else %}{{ m.content }}{% endif %}"), ["hm!b<|im_end|>é<|im_end|>"]),
        (in_chatml(FORGETS), ["hm!b<|im_end|>", "é<|im_end|>"]),
        (in_chatml("{{ m.content[0].text }}"), ["hm!b<|im_end|>é<|im_end|>"]),
        (
            in_chatml("{{ m.content }}") + "{{ '' if add_generation_prompt else eos_token }}",
            ["hm!b<|im_end|>é<|im_end|><|endoftext|>"],
        ),
        (template_of("<{{ m.role }}>{{ m.content }}", prompt="<assistant>"), ["hm!b<user>é<user>"]),
        (
            template_of("<{{ m.role }}>{{ m.content }}.", prompt="<assistant>think:"),
            ["hm!b.é."],
        ),
    ],
)
def test_what_is_learnt_under_each_kind_of_template(source, expected):
    marks = "<|im_start|>", "<|im_end|>", "<user>"
    assert learnt(source, turns("a", "hm!b", "c", "é"), marks=marks) == expected


def test_parts_go_to_a_template_that_takes_them_and_are_joined_for_others():
    parts = [{"type": "text", "text": "x"}, {"type": "text", "text": "y", "image": None}]
    each = "{% for part in m.content %}({{ part.text }}){% endfor %}"
    both = in_chatml(
        f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{each}{{% endif %}}"
    )
    assert learnt(both, turns(parts, parts)) == ["(x)(y)<|im_end|>"]
    for only_text in (
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{{ m.content if m.content is string }}",
    ):
        assert learnt(in_chatml(only_text), turns(parts, parts)) == ["xy<|im_end|>"]


def test_tool_calls_are_learnt_and_their_results_are_not():
    source = in_chatml(
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    )
    as_text = {"name": "add", "arguments": '{"a": 1}'}
    result = [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "Two"}]
    for call in [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": as_text}]},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
    ]:
        chat = [*turns("a"), call, *result]
        assert learnt(source, chat) == [f"{json.dumps(CALL['function'])}<|im_end|>Two<|im_end|>"]
        with pytest.raises(ValueError, match=r"leaves out tool calls.*task\.template"):
            learnt(CHATML, chat)


def test_a_template_that_tells_the_date_always_tells_the_same():
    source = "{{ strftime_now('%d %b %Y') }}" + CHATML
    assert (
        Template(tiny.tokenizer(source), "2020-02-03").render(turns("a")).startswith("03 Feb 2020")
    )


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "has no chat template"),
        ("{{ messages | length }}" + CHATML, "cannot be told from the rest"),
        (in_chatml("{{ m.content if m.role == 'user' }}"), "leaves out the assistant's reply"),
        ("{% for", "the chat template says"),
    ],
)
def test_a_template_that_cannot_serve_is_named(source, words):
    with pytest.raises(InputError, match=rf"{words}.*task\.template"):
        Template(tiny.tokenizer(source), "2020-02-03")


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role 'narrator'. Use system"),
        ({"messages": [{"role": "user"}]}, "Give each a `role` and a `content`"),
        ({"messages": "[{"}, "not valid JSON"),
        ({"messages": turns([{"type": "image"}], "b")}, "type 'image'"),
        ({"text": "x"}, r"only the keys \['text'\]"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "task=preference"),
        ({"instruction": "a", "output": {"b": 1}}, "Give each a `role`"),
        (7, "where an object is due"),
    ],
)
def test_a_broken_record_is_named_with_its_place(tmp_path, base, record, words):
    records = [{"messages": turns("a", "b")}, record]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2))
    for file, place in (
        (tmp_path / "a.json", "entry"),
        (tiny.write(tmp_path / "a.jsonl", records), "line"),
    ):
        with pytest.raises(InputError, match=f"{file}, {place} 2: .*{words}"):
            Chat(str(base), chats=file).train_data()


def test_every_kind_of_file_gives_the_same_tokens(tmp_path, base):
    records = [{"messages": chat} for chat in tiny.chats(300)]
    tiny.write(tmp_path / "a.jsonl", records)
    (tmp_path / "a.json").write_text(json.dumps(records, ensure_ascii=False), "utf-8-sig")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows(
            [["messages"], *([json.dumps(one["messages"])] for one in records)]
        )
    sets = [Chat(str(base), chats=file).train_data() for file in tmp_path.glob("a.*")]
    assert len(sets) == 4
    assert len({data.tokens.read().tobytes() for data in sets}) == 1
    assert [len(data) for data in sets] == [285] * 4


def test_it_says_what_was_cut_or_left_out(tmp_path, base, caplog):
    chats = [
        turns("a", "b"),
        turns("a" * 99, "b"),
        turns("a", "b" * 99),
        turns("a"),
        turns("c", "d"),
    ]
    task = Chat(str(base), chats=tiny.write(tmp_path / "a.jsonl", chats), context=40, held_out=0)
    with caplog.at_level(logging.INFO):
        data = task.train_data()
    assert (
        "5 chats, with 26 tokens to learn. 2 were cut at task.context=40, and 2 have" in caplog.text
    )
    assert r"<|im_start|>assistant\n[[b<|im_end|>\n]]" in caplog.text
    assert [data[n].id for n in range(3)] == [0, 2, 4]
    assert task.lengths(data).tolist() == [23, 40, 23]
    assert task.eval_data() is None
    with pytest.raises(InputError, match=r"a larger task\.context"):
        Chat(str(base), chats=tmp_path / "a.jsonl", context=5).train_data()
    with pytest.raises(InputError, match=r"line 1: it has .* where an object"):
        Preference(str(base), pairs=tmp_path / "a.jsonl").train_data()
