"""Conversations and preference pairs, from records in the forms that people publish.

A function here raises ValueError for a broken record. Its text follows the record's place.
"""

import json
import re
from typing import Any, NamedTuple

Message = dict[str, Any]  # as transformers' chat templates take it

ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "ipython": "tool",
}
# The keys for each thing. Of those that a record has, the first counts.
TURNS = ("messages", "conversations", "conversation")
PROMPT = ("instruction", "prompt", "question")
REPLY = ("output", "completion", "response", "answer")
SYSTEM = ("system", "system_prompt")
CHOSEN = ("chosen", "preferred_output", "chosen_response")
REJECTED = ("rejected", "non_preferred_output", "rejected_response")

TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")  # as in Anthropic's HH-RLHF


class Conversation(NamedTuple):
    messages: list[Message]
    trained: list[int]  # the numbers of the turns to learn from
    tools: list[Any] | None


def read_chat(record: Any) -> Conversation:
    """From `messages`, ShareGPT, Alpaca, or a prompt with a completion."""
    record = _as_object({"messages": record} if isinstance(record, list) else record)
    turns = _first(record, TURNS)
    reply = _first(record, REPLY)
    if turns is not None:
        return _chat(record, [], _messages(_parsed(turns)))
    if _first(record, PROMPT) is not None and reply is not None:
        history, prompt = _prompt(record)
        return _chat(record, prompt, _messages(reply, "assistant"), history)
    if _first(record, CHOSEN) is not None:
        raise ValueError("it is a preference pair. Use task=preference, with data.pairs")
    raise ValueError(
        f"it has no conversation, only the keys {list(record)!r:.200}. Give it `messages`, "
        "`conversations`, `instruction` and `output`, or `prompt` and `completion`"
    )


def read_pair(record: Any) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation. Only what follows their prompt is learnt from."""
    record = _as_object(record)
    if isinstance(record.get("input"), dict):  # OpenAI's
        record = _as_object(record | {"input": None} | record["input"])
    sides = [_first(record, keys) for keys in (CHOSEN, REJECTED)]
    if None in sides:
        raise ValueError(
            f"it is no pair, since it has only the keys {list(record)!r:.200}. Give it `chosen` "
            "and `rejected`. For plain conversations, use task=chat"
        )
    chosen, rejected = (_messages(_from_transcript(side), "assistant") for side in sides)
    if any(side and side[0]["role"] != "assistant" for side in (chosen, rejected)):
        shared = 0  # Each side is a whole conversation.
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        if not shared:
            raise ValueError("its two sides start differently. Give both the same prompt")
        prompt = chosen[:shared]
        del chosen[:shared], rejected[:shared]
    elif (turns := _first(record, TURNS)) is not None:
        prompt = _messages(_parsed(turns))
        if prompt[-len(chosen) :] == chosen:
            del prompt[-len(chosen) :]
    else:
        history, last = _prompt(record)
        prompt = history + last
    if not prompt:
        raise ValueError("it has no prompt. Give it a `prompt`, or whole conversations as sides")
    return _chat(record, prompt, chosen), _chat(record, prompt, rejected)


def _chat(
    record: dict[str, Any],
    prompt: list[Message],
    reply: list[Message],
    history: list[Message] | None = None,
) -> Conversation:
    """The assistant's turns are learnt from, but for those of the `prompt`."""
    parts = [(history or [], True), (prompt, False), (reply, True)]
    turns = [(dict(message), is_trained) for part, is_trained in parts for message in part]
    system = _first(record, SYSTEM)
    if system and turns and turns[0][0]["role"] != "system":
        turns.insert(0, (_messages(system, "system")[0], False))
    trained = []
    for number, (message, is_trained) in enumerate(turns):
        weight = message.pop("weight", 1)
        if weight not in (0, 1):
            raise ValueError(f"a turn has the weight {weight!r:.40}. Give 1, or 0 to leave it out")
        is_said = text_of(message).strip() or message.get("tool_calls")
        # A first turn answers nothing, and no template has a prompt for it.
        if is_trained and weight and is_said and number and message["role"] == "assistant":
            trained.append(number)
    tools = _parsed(record.get("tools") or [])
    if not isinstance(tools, list):
        raise ValueError(f"its tools are {tools!r:.80}. Give a list")
    tools = [_as_function(tool) for tool in tools]
    return Conversation([message for message, _ in turns], trained, tools or None)


def _prompt(record: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    """Alpaca's `history`, and the prompt after it."""
    history = []
    for pair in _parsed(record.get("history") or []):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f"its history holds {pair!r:.80}. Give [prompt, reply] pairs")
        history += _messages(pair[0], "user") + _messages(pair[1], "assistant")
    prompt = _first(record, PROMPT)
    if isinstance(prompt, list | dict):
        return history, _messages(prompt, "user")
    parts = [
        _text(one) for one in (prompt, _first(record, ("input", "context"))) if one is not None
    ]
    text = "\n\n".join(part for part in parts if part.strip())
    return history, _messages(_from_transcript(text), "user") if parts else []


def _from_transcript(value: Any) -> Any:
    if not isinstance(value, str) or not value.startswith("\n\nHuman:"):
        return value
    words = TRANSCRIPT.split(value.removesuffix("\n\nAssistant:"))[1:]
    return [
        {"role": who, "content": what} for who, what in zip(words[::2], words[1::2], strict=True)
    ]


def _messages(value: Any, role: str | None = None) -> list[Message]:
    """From a list of turns. With a `role`, also from one turn, or from its content alone."""
    if role and isinstance(value, dict):
        value = [value]
    elif role and (not isinstance(value, list) or any(map(_is_part, value))):
        value = [{"role": role, "content": value}]
    if not isinstance(value, list):
        raise ValueError(f"its turns are {value!r:.80}. Give a list")
    return [_message(turn) for turn in value]


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and "type" in value and "role" not in value


def _message(turn: Any) -> Message:
    message = _as_object(turn)
    name = message.pop("from", None) or message.get("role")
    content = message.pop("value", message.get("content"))
    if name is None or (content is None and not message.keys() & {"tool_calls", "function_call"}):
        raise ValueError(
            f"it has the turn {turn!r:.120}. Give each a `role` and a `content`, or a `from` and "
            "a `value`"
        )
    name = str(name).strip().lower()
    if name not in ROLES:
        raise ValueError(f"a turn has the role {name!r}. Use system, user, assistant or tool")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if name == "function_call":
        calls = content
        content = None
    if calls:
        calls = _parsed(calls)
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message | {"role": ROLES[name], "content": _content(content)}


def _content(content: Any) -> str | list[dict[str, str]]:
    if not isinstance(content, list):
        return "" if content is None else _text(content)
    parts = []
    for part in map(_as_object, content):
        if part.get("type") not in ("text", "input_text", "output_text"):
            raise ValueError(f"a turn has a part of type {part.get('type')!r}. Give only text")
        parts.append({"type": "text", "text": _text(part.get("text"))})
    return parts


def text_of(message: Message) -> str:
    """Its content, with any parts joined."""
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float) or value != value:
        raise ValueError(f"it has {value!r:.80} where text is due. Give a string")
    return str(value)


def _call(call: Any) -> dict[str, Any]:
    """OpenAI's files have the arguments as JSON text, and templates take a dict."""
    call = _as_function(call)
    function = _as_object(call["function"])
    if not isinstance(function.get("name"), str):
        raise ValueError(f"it has the tool call {call!r:.120}. Give it a `name` and `arguments`")
    return call | {"function": function | {"arguments": _parsed(function.get("arguments") or {})}}


def _as_function(value: Any) -> dict[str, Any]:
    value = _as_object(value)
    return value if "function" in value else {"type": "function", "function": value}


def _as_object(value: Any) -> dict[str, Any]:
    """A copy without nulls, which Parquet gives for every key that some other record has."""
    if not isinstance(value, dict):
        raise ValueError(f"it has {value!r:.80} where an object is due. Fix or remove it")
    return {key: item for key, item in value.items() if item is not None}


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if key in record), None)


def _parsed(value: Any) -> Any:
    """A cell of a table has a list as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{value!r:.80} is not valid JSON ({error}). Fix or remove it") from None
