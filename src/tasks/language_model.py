"""Fine-tunes a causal language model from Hugging Face on a text file, in full or with LoRA."""

import math
import os
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from muster.engine import InputError, Metrics, Prediction, Task, require

PADDING = -100  # a target that cross_entropy ignores


def from_pretrained(kind: str, name: str, **options: Any) -> Any:
    transformers = require("transformers", "hf")
    transformers.logging.disable_progress_bar()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Loader workers are forks.
    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load {name}: {cause} Check model.name.") from None


def causal_lm(name: str, lora: dict[str, Any] | None = None) -> nn.Module:
    """`lora` holds the arguments of peft's LoraConfig."""
    if lora is None:
        return from_pretrained("AutoModelForCausalLM", name, dtype=torch.float32)
    peft = require("peft", "lora")
    return peft.get_peft_model(causal_lm(name), peft.LoraConfig(**lora))


def read_text(path: str, encoding: str) -> str:
    """Line endings, a byte-order mark and the way that accents are composed make no difference."""
    remedy = "Save it as plain text in UTF-8, or set data.encoding (utf-16, cp1252...)."
    try:
        text = Path(path).expanduser().read_text(encoding)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a text file.") from None
    except (UnicodeError, LookupError) as error:
        raise InputError(f"Cannot read {path}: {error}. {remedy}") from None
    if "\0" in text:
        raise InputError(f"Cannot read {path}: it holds zero bytes, as UTF-16 does. {remedy}")
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff")).strip()


@dataclass
class Windows:
    """Neighbours share one token, so that every token but the first is a target exactly once."""

    tokens: Tensor
    context: int

    def __len__(self) -> int:
        return math.ceil(max(len(self.tokens) - 1, 0) / self.context)

    def __getitem__(self, index: int) -> Tensor:
        return self.tokens[index * self.context : (index + 1) * self.context + 1].long()


@dataclass
class LanguageModel(Task):
    tokenizer: str
    text: str | None = None
    eval_text: str | None = None
    encoding: str = "utf-8"
    context: int = 128
    held_out: float = 0.05

    pretrained = True

    def __post_init__(self) -> None:
        if self.context < 1 or not 0 < self.held_out <= 1:
            raise InputError("Give a task.context of 1 or more, and a task.held_out in (0, 1].")

    def tokenize(self, path: str | None) -> Tensor:
        if path is None:
            raise InputError("There is no text. Name a file with data.text=PATH.")
        if not (text := read_text(str(path), self.encoding)):
            raise InputError(f"{path} holds no text. Name another file.")
        tokenizer = from_pretrained("AutoTokenizer", self.tokenizer)
        if not tokenizer.vocab_size:  # transformers makes an empty one where its files are missing.
            raise InputError(f"{self.tokenizer} has no tokenizer. Name one with task.tokenizer.")
        # In pieces of whole lines: a tokenizer takes a hundred times the memory of its text.
        pieces = (match[0] for match in re.finditer(r"(?s).{1,200000}[^\n]*", text))
        ids = (tokenizer.encode(piece, add_special_tokens=False, verbose=False) for piece in pieces)
        return torch.cat([torch.tensor(piece, dtype=torch.int32) for piece in ids])

    @cached_property
    def parts(self) -> tuple[Tensor, ...]:
        """The tokens of `text` to train on, and those at its end that are held out."""
        tokens = self.tokenize(self.text)
        held_out = 0 if self.eval_text else max(round(len(tokens) * self.held_out), 2)
        return tokens.tensor_split([max(len(tokens) - held_out, 0)])

    def train_data(self) -> Windows:
        return Windows(self.parts[0], self.context)

    def eval_data(self) -> Windows:
        tokens = self.tokenize(self.eval_text) if self.eval_text else self.parts[1]
        return Windows(tokens, self.context)

    def build_model(self, make: Any) -> nn.Module:
        model = make()
        most = getattr(model.config, "max_position_embeddings", None) or math.inf
        if self.context > most:
            raise InputError(f"task.context is {self.context}, but the model takes {most} at most.")
        return model

    def collate(self, samples: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Padding needs no mask: it comes last, where a causal model does not look."""
        padded = pad_sequence(samples, batch_first=True, padding_value=PADDING)
        return padded[:, :-1].clamp(min=0), padded[:, 1:]

    def token_losses(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Each window's summed loss, and its number of targets."""
        inputs, targets = batch
        logits = model(input_ids=inputs, use_cache=False).logits
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view(targets.shape).sum(1), (targets != PADDING).sum(1)

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        losses, counts = self.token_losses(model, batch)
        return losses.sum(), counts.sum()

    def predict(self, model: nn.Module, batch: Any) -> list[Prediction]:
        losses, counts = self.token_losses(model, batch)
        pairs = zip(losses.tolist(), counts.tolist(), strict=True)
        return [{"summed_loss": loss, "tokens": count} for loss, count in pairs]

    def score(self, predictions: list[Prediction], data: Any) -> Metrics:
        tokens = sum(one["tokens"] for one in predictions)
        loss = sum(one["summed_loss"] for one in predictions) / tokens
        perplexity = math.exp(loss) if loss < 700 else None  # Beyond that, a float overflows.
        return {"perplexity": perplexity, "loss": loss, "tokens": tokens}
