"""Fine-tunes a causal language model from Hugging Face on a corpus, in full or with LoRA."""

import logging
import math
import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from muster.data import Mixture
from muster.data.formats.shard import find_files
from muster.data.tokens import Corpus, Tokens
from muster.engine import InputError, Metrics, Prediction, Task, require

from .attention import logits_by_row

log = logging.getLogger(__name__)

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


def causal_lm(
    name: str, lora: dict[str, Any] | None = None, dtype: str = "float32", bits: int | None = None
) -> nn.Module:
    """`lora` holds the arguments of peft's LoraConfig. Its adapters are fp32, whatever `dtype`."""
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f"model.dtype is {dtype!r}. Use float32 or bfloat16.")
    # With 8 bits, a sample's rounding would follow the others in its batch.
    if bits is not None and (bits != 4 or lora is None):
        raise InputError("model.bits takes 4, and needs model.lora to have something to train.")
    peft: Any = None if lora is None else require("peft", "lora")  # before a long download
    options = {"dtype": getattr(torch, dtype)}
    if bits:
        require("bitsandbytes", "qlora")
        options["quantization_config"] = require("transformers", "hf").BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=options["dtype"],
        )
    model = from_pretrained("AutoModelForCausalLM", name, **options)
    if lora is None:
        return model
    return peft.get_peft_model(model, peft.LoraConfig(**lora))


def load_tokenizer(name: str) -> Any:
    tokenizer = from_pretrained("AutoTokenizer", name)
    if not tokenizer.vocab_size:  # transformers makes an empty one where its files are missing.
        raise InputError(f"{name} has no tokenizer. Name one with task.tokenizer.")
    return tokenizer


def require_context(model: Any, context: int) -> None:
    most = getattr(model.config, "max_position_embeddings", None) or math.inf
    if context > most:
        raise InputError(f"task.context is {context}, but the model takes {most} at most.")


def files_by_name(text: Any) -> dict[str, list[Path]]:
    """The files of each corpus. A lone corpus is named ""."""
    corpora = text if isinstance(text, dict) else {"": text}
    return {
        name: find_files(files if isinstance(files, list) else str(files))
        for name, files in corpora.items()
    }


def without(text: Any, eval_text: Any) -> dict[str, list[Path]]:
    """`files_by_name`, less the files that are evaluated on."""
    others = files_by_name(eval_text).values() if eval_text else []
    left_out = {path.resolve() for files in others for path in files}
    corpora = {}
    for name, files in files_by_name(text).items():
        kept = [path for path in files if path.resolve() not in left_out]
        if kept and len(kept) < len(files):
            log.info(f"Leaving {len(files) - len(kept)} of the evaluation's files out of training")
        corpora[name] = kept or files  # If both keys name the same files, that is meant.
    return corpora


@dataclass
class Windows:
    """Neighbours share one token, so that every token but the first is a target exactly once."""

    tokens: Tokens
    context: int

    def __len__(self) -> int:
        return math.ceil(max(len(self.tokens) - 1, 0) / self.context)

    def __getitem__(self, index: int) -> Tensor:
        start = range(len(self))[index] * self.context
        return torch.from_numpy(self.tokens[start : start + self.context + 1].read())


@dataclass
class LanguageModel(Task):
    tokenizer: str
    text: Any = None  # a file, a glob or a list of them; or a dict of these, by name
    eval_text: Any = None
    encoding: str = "utf-8"
    context: int = 128
    held_out: float = 0.05
    weights: dict[str, float] | None = None
    field: str = "text"
    generate: int = 0  # the most tokens to add to each evaluation sample's prompt
    prompt: int = 16

    pretrained = True
    begins_documents = True  # as the tokenizer begins a text; a stored run keeps its own way

    def __post_init__(self) -> None:
        if self.context < 1 or not 0 < self.held_out <= 1:
            raise InputError("Give a task.context of 1 or more, and a task.held_out in (0, 1].")
        if self.generate and not 0 < self.prompt < self.prompt + self.generate <= self.context:
            raise InputError(
                "task.prompt and task.generate must be 1 or more, and together fit task.context."
            )
        if self.weights is not None and not isinstance(self.text, dict):
            raise InputError(
                "data.weights needs named corpora: data.text={web: GLOB, books: GLOB}."
            )

    @cached_property
    def encoder(self) -> Any:
        """The tokenizer that `tokenizer` names."""
        return load_tokenizer(self.tokenizer)

    def state_dict(self) -> dict[str, Any]:
        return {"begins_documents": self.begins_documents}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.begins_documents = state.get("begins_documents", False)

    def preprocessors(self, model: nn.Module) -> list[Any]:
        return [self.encoder]

    def tokenize(self, text: Any, eval_text: Any = None) -> dict[str, Tokens]:
        """The tokens of each corpus by name, less the files of `eval_text`."""
        if text is None or text == {}:
            raise InputError("There is no text. Name a file or a glob with data.text=PATH.")
        files = without(text, eval_text)
        corpora = {name: Corpus(files[name], self.field, self.encoding) for name in files}
        return {
            name: corpus.tokenize(self.encoder, self.begins_documents)
            for name, corpus in corpora.items()
        }

    @cached_property
    def parts(self) -> tuple[dict[str, Tokens], dict[str, Tokens]]:
        """Of each corpus in `text`: the tokens to train on, and those held out at its end."""
        training = {}
        held_out = {}
        for name, tokens in self.tokenize(self.text, self.eval_text).items():
            count = 0 if self.eval_text else max(round(len(tokens) * self.held_out), 2)
            cut = max(len(tokens) - count, 0)
            training[name] = tokens[:cut]
            held_out[name] = tokens[cut:]
        return training, held_out

    def windows(self, corpora: dict[str, Tokens], weights: Any = None) -> Windows | Mixture:
        parts = {name: Windows(tokens, self.context) for name, tokens in corpora.items()}
        return parts[""] if list(parts) == [""] else Mixture(parts, weights)

    def train_data(self) -> Windows | Mixture:
        return self.windows(self.parts[0], self.weights)

    def eval_data(self) -> Windows | Mixture:
        return self.windows(self.tokenize(self.eval_text) if self.eval_text else self.parts[1])

    def build_model(self, make: Any) -> nn.Module:
        model = make()
        require_context(model, self.context)
        return model

    def blocks(self, model: Any) -> list[nn.Module]:
        """An embedding and a head that are not tied are large, and need not be whole together."""
        layers = super().blocks(model)
        if getattr(model.config, "tie_word_embeddings", True):
            return layers
        in_layers = {module for layer in layers for module in layer.modules()}
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        first, last = ([end] if end is not None and end not in in_layers else [] for end in ends)
        return first + layers + last

    def collate(self, samples: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Padding needs no mask: it comes last, where a causal model does not look."""
        padded = pad_sequence(samples, batch_first=True, padding_value=PADDING)
        return padded[:, :-1].clamp(min=0), padded[:, 1:]

    def token_losses(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Each window's summed loss, and its number of targets."""
        inputs, targets = batch
        logits = logits_by_row(model, inputs, [inputs.shape[1]]).float()
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view(targets.shape).sum(1), (targets != PADDING).sum(1)

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        losses, counts = self.token_losses(model, batch)
        return losses.sum(), counts.sum()

    def predict(self, model: nn.Module, batch: Any) -> list[Prediction]:
        losses, counts = self.token_losses(model, batch)
        pairs = zip(losses.tolist(), counts.tolist(), strict=True)
        predictions = [{"summed_loss": loss, "tokens": count} for loss, count in pairs]
        if self.generate:
            for prediction, texts in zip(predictions, self.continued(model, batch), strict=True):
                prediction |= texts
        return predictions

    def continued(self, model: Any, batch: Any) -> list[Prediction]:
        """Each window's first tokens, and the likeliest ones to follow, as text."""
        inputs, targets = (tensor[:, : self.prompt] for tensor in batch)
        padding = (targets == PADDING).sum(1).tolist()
        prompts = [row[: len(row) - count] for row, count in zip(inputs, padding, strict=True)]
        padded = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        tokens = model.generate(
            input_ids=padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=self.generate,
            do_sample=False,
            pad_token_id=self.encoder.eos_token_id,
        )
        decode = partial(self.encoder.decode, skip_special_tokens=True)
        pairs = zip(prompts, tokens[:, padded.shape[1] :], strict=True)
        return [{"prompt": decode(prompt), "generated": decode(new)} for prompt, new in pairs]

    def score(self, predictions: list[Prediction], data: Any) -> Metrics:
        metrics = measure(predictions)
        start = 0
        for name, part in data.parts.items() if isinstance(data, Mixture) else []:
            if own := predictions[start : start + len(part)]:  # eval.limit may leave it none
                metrics |= {f"{name}/{key}": value for key, value in measure(own).items()}
            start += len(part)
        return metrics


def measure(predictions: list[Prediction]) -> Metrics:
    tokens = sum(one["tokens"] for one in predictions)
    loss = sum(one["summed_loss"] for one in predictions) / tokens
    perplexity = math.exp(loss) if loss < 700 else None  # Beyond that, a float overflows.
    return {"perplexity": perplexity, "loss": loss, "tokens": tokens}
