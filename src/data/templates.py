"""Finds the assistant's tokens in what a model's chat template makes of a conversation.

A turn's text is what the template adds to the prompt that the model would get for it. So the model
learns just what it has to write, with the end of the turn, and generation tags make no difference.
"""

import os
import re
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from .chats import Conversation, Message, text_of
from .files import DataError

REMEDY = "Name a file with another Jinja template in task.template"
QUESTION = {"role": "user", "content": "Ping?"}
ANSWER = {"role": "assistant", "content": "Pong"}
ORDER = {"role": "system", "content": "Play."}
PROBES = {"user": [QUESTION, ANSWER], "assistant": [QUESTION, ANSWER], "system": [ORDER, QUESTION]}
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Passage(NamedTuple):
    """Text that the model reads in one piece."""

    text: str
    spans: list[tuple[int, int]]  # of the characters that it learns


class Template:
    """Its methods raise ValueError for a conversation that the template cannot take."""

    def __init__(self, tokenizer: Any, date: str) -> None:
        """`date` stands for today in a template that tells it, so that tokens never change."""
        self.tokenizer = tokenizer
        name = tokenizer.name_or_path
        if not tokenizer.chat_template:
            raise DataError(
                f"{name} has no chat template. Name an instruction-tuned model in model.name, or a "
                "file with a Jinja template in task.template. For plain text, use "
                "task=language_model."
            )
        if not tokenizer.is_fast:
            raise DataError(
                f"The tokenizer of {name} cannot tell which characters a token stands for. Name "
                "one that has a tokenizer.json in task.tokenizer."
            )
        now = datetime.fromisoformat(date)
        self.sources = [  # without tools, and with them
            TODAY.sub(
                lambda call: repr(now.strftime(call[2])), tokenizer.get_chat_template(None, tools)
            )
            for tools in (None, ["some"])
        ]
        self.version = self.sources, tokenizer.special_tokens_map
        self.marks = tuple(tokenizer.get_added_vocab())
        self.text_form = str if self._shows([QUESTION, ANSWER]) else list
        self.takes_parts = {
            role: self._shows(
                [_as(list if one["role"] == role else self.text_form, one) for one in chat]
            )
            for role, chat in PROBES.items()
        }
        try:
            list(self.passages(Conversation([QUESTION, ANSWER], [1], None)))
        except ValueError as error:
            raise DataError(f"Cannot train with {name}: {error}.") from None

    def render(self, messages: list[Message], tools: Any = None, prompts: bool = False) -> str:
        """With `prompts`, the text ends where the assistant's next turn begins."""
        return self._apply([self._fitted(message) for message in messages], tools, prompts)

    def _apply(self, messages: list[Message], tools: Any, prompts: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=prompts,
                tokenize=False,
                chat_template=self.sources[bool(tools)],
            )
        except Exception as error:  # A template is a program, and may raise anything.
            cause = str(error).rstrip(".")
            raise ValueError(f'the chat template says "{cause}". Fix that. Or: {REMEDY}') from None

    def _shows(self, messages: list[Message]) -> bool:
        """Some templates leave out content of the wrong form, or print it as Python would."""
        try:
            text = self._apply(messages, None, False)
        except ValueError:
            return False
        return all(text_of(message) in text for message in messages) and "'text'" not in text

    def _fitted(self, message: Message) -> Message:
        """With its content as a text or as parts, whichever the template takes."""
        if not isinstance(message["content"], str) and self.takes_parts.get(message["role"]):
            return message
        return _as(list if self.text_form is list and self.takes_parts["user"] else str, message)

    @cached_property
    def closing(self) -> str:
        """What ends a reply where the template adds nothing to it: the next turn's first token."""
        alone = self.render([QUESTION, ANSWER])
        if not alone.rstrip().endswith("Pong"):
            return ""
        rest = self.render([QUESTION, ANSWER, QUESTION]).removeprefix(alone)
        marks = [mark for mark in self.marks if rest.startswith(mark)]
        return max(marks, key=len, default="")

    def end_of_turn(self) -> int | None:
        """The special token that follows a reply, if one does."""
        text, _ = self.turn(Conversation([QUESTION, ANSWER], [1], None), 1)
        rest = text.rpartition("Pong")[2].lstrip()
        marks = [mark for mark in self.marks if rest.startswith(mark)]
        return self.tokenizer.get_added_vocab().get(max(marks, key=len, default=None))

    def passages(self, chat: Conversation) -> Iterator[Passage]:
        """One for the whole chat, unless the template rewrites earlier turns as it goes on.

        Many drop old reasoning. Then a later turn is learnt in a passage of its own, after the
        very prompt that the model will get.
        """
        passage = Passage("", [])
        for number in chat.trained:
            text, start = self.turn(chat, number)
            earlier = passage.text
            bare = earlier.removesuffix(self.tokenizer.eos_token or "")
            if not text.startswith(earlier) and bare.rstrip().endswith(self.marks):
                earlier = bare  # Some end the last turn twice.
            if text[:start].startswith(earlier):
                spans = [(first, min(last, len(earlier))) for first, last in passage.spans]
            else:
                yield passage
                spans = []
            passage = Passage(text, [*spans, (start, len(text))])
        if passage.spans:
            yield passage

    def turn(self, chat: Conversation, number: int) -> tuple[str, int]:
        """The text up to the end of that turn, and where in it the assistant begins."""
        message = chat.messages[number]
        prompt = self.render(chat.messages[:number], chat.tools, prompts=True)
        found = self._with_reply(chat.messages[:number], prompt, message, chat.tools)
        if not found:  # Mistral's has the system turn only in a prompt that is still open.
            simple = self._with_reply(
                [QUESTION], self.render([QUESTION], None, True), message, None
            )
            if not simple:
                raise ValueError(
                    "the chat template rewrites a prompt once its reply is added, so the "
                    f"assistant's tokens cannot be told from the rest. {REMEDY}"
                )
            found = prompt + simple[0][simple[1] :], len(prompt)
        text, start = found
        calls = [call["function"]["name"] for call in message.get("tool_calls", [])]
        if any(name not in text[start:] for name in calls):
            raise ValueError(f"the chat template leaves out tool calls. {REMEDY}")
        if not calls and text_of(message).strip()[-1:] not in text[start:]:
            raise ValueError(f"the chat template leaves out the assistant's reply. {REMEDY}")
        return text + ("" if calls else self.closing), start

    def _with_reply(
        self, before: list[Message], prompt: str, reply: Message, tools: Any
    ) -> tuple[str, int] | None:
        """Like `turn`. None if the reply does not just follow what came `before`."""
        text = self.render([*before, reply], tools)
        if text.startswith(prompt):
            return text, len(prompt)
        # A prompt may open the reply with a mark, such as <think>, that this one lacks.
        start = len(_common_start(prompt, text))
        closed = _common_start(prompt, self.render(before, tools))
        is_whole = text_of(before[-1]).strip()[-20:] in closed or before[-1]["role"] != "user"
        return (text, start) if is_whole and start >= len(closed.rstrip()) else None

    def encode(self, passage: Passage) -> tuple[list[int], list[bool]]:
        """Its tokens, and for each whether it is learnt."""
        # JSON can hold half of a surrogate pair, which no tokenizer takes.
        text = passage.text.encode(errors="replace").decode()
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        is_learnt = bytearray(len(text) + 1)
        for start, stop in passage.spans:
            is_learnt[start:stop] = b"\1" * (stop - start)
        # A token's last character decides. A trimmed offset lies at the end of a blank token.
        learnt = [bool(is_learnt[max(stop - 1, 0)]) for _, stop in encoded["offset_mapping"]]
        return encoded["input_ids"], learnt


def _as(form: type, message: Message) -> Message:
    if isinstance(message["content"], form):
        return message
    text = text_of(message)
    return message | {"content": text if form is str else [{"type": "text", "text": text}]}


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071  These are no paths.
