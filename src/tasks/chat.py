"""Fine-tunes a causal language model on conversations. It learns only the assistant's turns."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from muster.data import DataError, Mixture
from muster.data.chats import Conversation, read_chat
from muster.data.dialogues import Dialogue, DialogueReader, Dialogues, Row, marked
from muster.data.files import some
from muster.data.templates import Template
from muster.engine import InputError, Metrics, Prediction, Task

from .language_model import files_by_name, load_tokenizer, require_context, without
from .packing import Packed, Runner

log = logging.getLogger(__name__)

Sets = dict[str, Dialogues]  # A lone set is named "".


@dataclass
class DialogueTask(Task):
    """What `chat` and `preference` share."""

    tokenizer: str
    template: str | None = None  # a file, in place of the tokenizer's own
    context: int = 1024
    held_out: float = 0.05
    weights: dict[str, float] | None = None
    encoding: str = "utf-8"

    pretrained = True
    noun = "chats"  # The files are in `data.chats` and `data.eval_chats`.

    def __post_init__(self) -> None:
        if self.context < 2 or not 0 <= self.held_out <= 1:
            raise InputError("Give a task.context of 2 or more, and a task.held_out from 0 to 1.")
        self.files = getattr(self, self.noun)
        self.eval_files = getattr(self, f"eval_{self.noun}")
        if self.weights is not None and not isinstance(self.files, dict):
            raise InputError(
                f"data.weights needs named sets: data.{self.noun}={{math: GLOB, code: GLOB}}."
            )
        self.runner = Runner()
        # A run keeps these two, so that it renders a chat the same way each time.
        self.date = date.today().isoformat()
        self.template_texts: dict[str, str] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"date": self.date, "template_texts": self.template_texts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.date = state.get("date", self.date)
        self.template_texts = state.get("template_texts", {})

    # The data

    def read(self, record: Any) -> Sequence[Conversation]:
        raise NotImplementedError

    @cached_property
    def renderer(self) -> Template:
        tokenizer = load_tokenizer(self.tokenizer)
        if self.template and self.template not in self.template_texts:
            try:
                text = Path(self.template).expanduser().read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise InputError(f"Cannot read task.template: {error}. Name a text file.") from None
            self.template_texts[self.template] = text
        if self.template:
            tokenizer.chat_template = self.template_texts[self.template]
        return Template(tokenizer, self.date)

    def tokenize(self, files: dict[str, list[Path]]) -> Sets:
        """Also says what became of the records."""
        reader = DialogueReader(self.read, self.renderer, self.context, self.encoding)
        sets = {name: reader(paths) for name, paths in files.items()}
        for name, data in sets.items():
            counts = data.counts
            text = (
                f"{some([path.name for path in files[name]], most=3)}: {counts['records']:,} "
                f"{self.noun}, with {counts['learnt']:,} tokens to learn. {counts['cut']:,} were "
                f"cut at task.context={self.context}, and {counts['records'] - len(data):,} have "
                "nothing to learn from and are left out."
            )
            if not len(data):
                raise DataError(f"{text} Give records with a reply, or a larger task.context.")
            log.info(text)
        return sets

    @cached_property
    def parts(self) -> tuple[Sets, Sets]:
        """Of each set: the records to train on, and those held out at its end."""
        if not self.files:
            raise InputError(f"There are no {self.noun}. Name a file with data.{self.noun}=PATH.")
        training = {}
        held_out = {}
        for name, data in self.tokenize(without(self.files, self.eval_files)).items():
            share = 0 if self.eval_files else self.held_out
            cut = len(data) - (share and max(round(len(data) * share), 1))
            training[name] = data.part(slice(int(cut)))
            held_out[name] = data.part(slice(int(cut), None))
        return training, held_out

    def train_data(self) -> Any:
        sets = self.parts[0]
        for data in [data for data in sets.values() if len(data)][:1]:
            rows = [marked(row, self.renderer.tokenizer) for row in data[0].rows[:2]]
            log.info("\n".join(["The first, with its learnt tokens in [[ ]]:", *rows]))
        return sets[""] if list(sets) == [""] else Mixture(sets, self.weights)

    def eval_data(self) -> Any:
        if not self.eval_files and not self.held_out:
            return None
        sets = self.tokenize(files_by_name(self.eval_files)) if self.eval_files else self.parts[1]
        return sets[""] if list(sets) == [""] else Mixture(sets)

    def lengths(self, data: Any) -> Any:
        sets = data.parts.values() if isinstance(data, Mixture) else [data]
        return torch.cat([torch.tensor(one.lengths) for one in sets])

    def check(self, data: Any) -> None:
        if len(data):
            self.example: Row = data[0].rows[0]

    def collate(self, samples: list[Dialogue]) -> tuple[Packed, list[Dialogue]]:
        return Packed.of([row for sample in samples for row in sample.rows]), samples

    # The model

    def build_model(self, make: Any) -> nn.Module:
        model = make()
        require_context(model, self.context)
        # Or a model that has learnt a new template would write on past the end of its turn.
        stops = model.generation_config.eos_token_id
        stops = stops if isinstance(stops, list) else [stops] * (stops is not None)
        if (end := self.renderer.end_of_turn()) not in (None, *stops):
            model.generation_config.eos_token_id = [*stops, end]
        return model

    def check_model(self, model: nn.Module) -> None:
        self.runner.fit(model, self.example)
        self.pads = not self.runner.packs

    def preprocessors(self, model: nn.Module) -> list[Any]:
        return [self.renderer.tokenizer]

    def losses_by_side(self, model: nn.Module, batch: Any) -> Tensor:
        """The summed loss of each sample, or of each side of each pair."""
        packed, samples = batch
        counts = [count for sample in samples for count in sample.learnt_by_side()]
        return torch.stack([own.sum() for own in self.runner.losses(model, packed).split(counts)])


@dataclass
class Chat(DialogueTask):
    chats: Any = None  # a file, a glob or a list of them; or a dict of these, by name
    eval_chats: Any = None
    generate: int = 0  # the most tokens of each evaluation chat's own last reply

    def read(self, record: Any) -> Sequence[Conversation]:
        return [read_chat(record)]

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, int]:
        packed, _ = batch
        return self.runner.losses(model, packed, "sum"), len(packed.targets)

    def predict(self, model: nn.Module, batch: Any) -> list[Prediction]:
        predictions = []
        for sample, loss in zip(batch[1], self.losses_by_side(model, batch).tolist(), strict=True):
            (tokens,) = sample.learnt_by_side()
            prediction = {"id": sample.id, "summed_loss": loss, "tokens": tokens}
            if self.generate:
                prediction |= self.reply(model, sample.rows[-1], batch[0].tokens.device)
            predictions.append(prediction)
        return predictions

    def reply(self, model: Any, row: Row, device: torch.device) -> Prediction:
        """The prompt of the row's last reply, and the likeliest tokens to follow it."""
        length = (~row.learnt).nonzero()[0][-1] + 1
        prompt = torch.tensor(row.tokens[None, :length], device=device)
        tokenizer = self.renderer.tokenizer
        tokens = model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(self.generate, self.context - length),
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )
        generated = tokenizer.decode(tokens[0, length:], skip_special_tokens=True)
        return {"prompt": tokenizer.decode(prompt[0]), "generated": generated}

    def score(self, predictions: list[Prediction], data: Any) -> Metrics:
        tokens = sum(one["tokens"] for one in predictions)
        return {"loss": sum(one["summed_loss"] for one in predictions) / tokens, "tokens": tokens}
