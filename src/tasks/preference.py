"""Direct preference optimization (Rafailov et al., 2023), on pairs of replies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muster.data.chats import Conversation, read_pair
from muster.engine import InputError, Metrics, Prediction, Step

from .chat import DialogueTask


@dataclass
class Preference(DialogueTask):
    pairs: Any = None  # a file, a glob or a list of them; or a dict of these, by name
    eval_pairs: Any = None
    beta: float = 0.1

    noun = "pairs"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.beta > 0:
            raise InputError(f"task.beta is {self.beta}. Give a positive number, such as 0.1.")
        self.reference: nn.Module | None = None
        # Whether the model with its adapters off is the one that the run started from.
        self.base_is_reference: bool | None = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"base_is_reference": self.base_is_reference}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.base_is_reference = state.get("base_is_reference")

    def read(self, record: Any) -> Sequence[Conversation]:
        return read_pair(record)

    def check_model(self, model: nn.Module) -> None:
        super().check_model(model)
        if self.base_is_reference is None:
            self.base_is_reference = has_idle_adapters(model)

    def build_frozen_models(self, make: Callable[[], nn.Module]) -> dict[str, nn.Module]:
        if self.base_is_reference:
            return {}
        self.reference = make()
        return {"reference": self.reference}

    def before_step(self, model: nn.Module, step: Step) -> None:
        model.eval()  # Dropout would put more noise into a margin than there is signal.

    def margins(self, model: Any, batch: Any) -> Tensor:
        """How much more the model prefers each chosen reply than the reference does, times beta."""
        losses = self.losses_by_side(model, batch)
        with torch.no_grad():
            if self.reference:
                before = self.losses_by_side(self.reference, batch)
            else:
                with model.disable_adapter():
                    before = self.losses_by_side(model, batch)
        chosen, rejected = (self.beta * (before - losses)).view(-1, 2).unbind(1)
        return chosen - rejected

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, int, dict[str, Tensor]]:
        margins = self.margins(model, batch)
        terms = {"accuracy": (margins > 0).sum(), "margin": margins.sum()}
        return -F.logsigmoid(margins).sum(), len(margins), terms

    def predict(self, model: nn.Module, batch: Any) -> list[Prediction]:
        margins = self.margins(model, batch)
        each = zip(batch[1], margins.tolist(), (-F.logsigmoid(margins)).tolist(), strict=True)
        return [{"id": sample.id, "margin": margin, "loss": loss} for sample, margin, loss in each]

    def score(self, predictions: list[Prediction], data: Any) -> Metrics:
        return {
            "loss": fmean(one["loss"] for one in predictions),
            "accuracy": fmean(one["margin"] > 0 for one in predictions),
            "margin": fmean(one["margin"] for one in predictions),
        }


def has_idle_adapters(model: Any) -> bool:
    """Whether only LoRA's adapters train, and add nothing yet, as after their usual start."""
    configs = getattr(model, "peft_config", {}).values()
    if not configs or any(one.peft_type != "LORA" or one.bias != "none" for one in configs):
        return False
    if any(one.modules_to_save or one.trainable_token_indices or one.use_dora for one in configs):
        return False
    factors = (".lora_B.", ".lora_embedding_A.")  # Of each adapter, the one that starts at zero.
    named = model.named_parameters()
    return not any(value.any() for name, value in named if any(map(name.__contains__, factors)))
