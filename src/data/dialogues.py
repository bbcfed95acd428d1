"""Chats or pairs as tokens: made once, by all ranks, and memory-mapped from the cache."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from . import cache
from .chats import Conversation
from .files import DataError
from .records import Records
from .templates import Template
from .tokens import TOKEN, Tokens, version_of

# A stored token has these bits above its id.
LEARNT = 1 << 30
BEGINS = 1 << 29  # a row
REJECTED = 1 << 28

FEWEST_RECORDS = 256  # in one entry of the cache
MOST_PARTS = 256  # of a file
RULES = 1  # Raise it when a record gets other tokens, so that caches are made again.


class Row(NamedTuple):
    """Tokens that attend to each other. The last is a learnt one."""

    tokens: np.ndarray
    learnt: np.ndarray
    side: int  # 1 for the rejected side of a pair


class Dialogue(NamedTuple):
    id: int  # the number of its record, from 0
    rows: list[Row]

    def learnt_by_side(self) -> list[int]:
        """How many tokens are learnt: of a chat, or of each side of a pair."""
        sides = groupby(self.rows, lambda row: row.side)
        return [sum(int(row.learnt.sum()) for row in rows) for _, rows in sides]


@dataclass(frozen=True)
class Dialogues:
    """The records that have something to learn from."""

    tokens: Tokens
    table: np.ndarray  # for each: its id, its first token's place, and its number of tokens
    counts: Counter[str]  # of all records, the cut ones, and the learnt tokens

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Dialogue:
        id, start, length = self.table[index].tolist()
        stored = self.tokens[start : start + length].read()
        rows = np.split(stored, np.flatnonzero(stored & BEGINS)[1:])
        return Dialogue(
            id, [Row(row % REJECTED, row & LEARNT > 0, int(row[0] & REJECTED > 0)) for row in rows]
        )

    @property
    def lengths(self) -> np.ndarray:
        return self.table[:, 2]

    def part(self, which: slice) -> "Dialogues":
        return replace(self, table=self.table[which])


@dataclass
class DialogueReader:
    read: Callable[[Any], Sequence[Conversation]]  # gives a record's one chat, or its two
    template: Template
    context: int  # the most tokens in a row
    encoding: str

    def __call__(self, files: list[Path]) -> Dialogues:
        """The first use reads, checks and tokenizes every record."""
        tokenizer = version_of(self.template.tokenizer)
        rules = RULES, self.read.__qualname__, self.template.version, tokenizer, self.context
        entries = []
        owners = []
        for number, file in enumerate(files):
            records = Records([file], encoding=self.encoding)
            size = max(-(-len(records) // MOST_PARTS), FEWEST_RECORDS)
            for start in range(0, len(records), size):
                part = range(start, min(start + size, len(records)))
                path = cache.path_for("chats", records.shard_checksums()[0][1], rules, part)
                entries.append(cache.Entry(path, partial(self.write, file, part)))
                owners.append(number)

        lengths = [np.zeros(0, np.int64)]
        counts: Counter[str] = Counter()
        checksums = [""] * len(files)
        for number, summary in zip(
            owners, cache.fill(entries, "Tokenizing the chats"), strict=True
        ):
            lengths.append(np.array(summary["lengths"]))
            counts.update(summary["counts"])
            checksums[number] += f"{summary['checksum']:x} "
        starts = np.cumsum([part.sum() for part in lengths])
        named = list(zip(map(str, files), checksums, strict=True))
        tokens = Tokens([entry.path for entry in entries], starts, named, 0, int(starts[-1]))
        each = np.concatenate(lengths)
        table = np.stack([np.arange(len(each)), np.cumsum(each) - each, each], 1)
        return Dialogues(tokens, table[each > 0], counts)

    def write(self, file: Path, part: range, entry: BinaryIO) -> cache.Summary:
        records = Records([file], encoding=self.encoding)
        lengths = []
        counts: Counter[str] = Counter(records=len(part))
        checksum = 0
        for index in part:
            record = records[index]
            try:
                sides = [self.encode(chat) for chat in self.read(record)]
            except ValueError as error:
                raise DataError(f"{records.where(index)}: {error}.") from None
            stored = np.concatenate([one | side * REJECTED for side, (one, _) in enumerate(sides)])
            if not all(len(one) for one, _ in sides):
                stored = stored[:0]
            lengths.append(len(stored))
            counts["cut"] += any(was_cut for _, was_cut in sides)
            counts["learnt"] += int(np.count_nonzero(stored & LEARNT))
            content = stored.astype(TOKEN).tobytes()
            checksum = zlib.crc32(content, checksum)
            entry.write(content)
        return {"lengths": lengths, "counts": counts, "checksum": checksum}

    def encode(self, chat: Conversation) -> tuple[np.ndarray, bool]:
        """Its rows as they are stored, and whether it was cut."""
        rows = [np.zeros(0, np.int64)]
        # A turn takes a token at least. Rendering each of the later ones would take long.
        reachable = [number for number in chat.trained if number < self.context]
        for passage in self.template.passages(chat._replace(trained=reachable)):
            tokens, learnt = self.template.encode(passage)
            row = np.array(tokens[: self.context]) | np.array(learnt[: self.context]) * LEARNT
            row[0] = row[0] & ~LEARNT | BEGINS
            rows.append(row[: np.flatnonzero(row & LEARNT).max(initial=-1) + 1])
            if len(tokens) > self.context:
                return np.concatenate(rows), True
        return np.concatenate(rows), reachable != chat.trained


def marked(row: Row, tokenizer: Any, longest: int = 400) -> str:
    """Its text, with the learnt tokens in [[ ]]. A long stretch loses its middle."""
    text = ""
    for is_learnt, pairs in groupby(zip(*row[:2], strict=True), lambda pair: pair[1]):
        stretch = tokenizer.decode([token for token, _ in pairs])
        if len(stretch) > longest:
            stretch = f"{stretch[: longest // 2]} ... {stretch[-longest // 2 :]}"
        text += f"[[{stretch}]]" if is_learnt else stretch
    # A terminal would obey some characters.
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)
