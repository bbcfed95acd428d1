"""Writes a model for use without Muster. Deferred weights pass through memory one at a time."""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from muster.engine.lazy.building import pretrained_weights_deferred
from muster.engine.lazy.deferred import Deferred, realize, values_of
from muster.errors import InputError

from .quantized import dequantized
from .saving import write_index
from .streaming import open_tensors, size_of, write_tensors
from .tensorfile import is_storable

LARGEST_FILE = 5 * 10**9  # bytes, as is usual on the Hub
FILE = "model.safetensors"


def is_a(model: nn.Module, module: str, kind: str) -> bool:
    """Whether it is of that class, of a library that need not be installed."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], kind))


def save_model(model: Any, folder: Path) -> None:
    """For `from_pretrained`, with any adapter merged. Other models give their state dict."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if is_a(model, "peft", "PeftModel"):
            model = _merged(dequantized(model), Path(scratch))
        if is_a(model, "transformers.modeling_utils", "PreTrainedModel"):
            _save_pretrained(model, folder)
        elif hasattr(model, "save_pretrained"):  # as diffusers' models have
            for parameter in model.parameters():
                realize(parameter)
            model.save_pretrained(folder)
        else:
            write_tensors(folder / FILE, _tensors_of(model))


def save_adapter(model: Any, folder: Path) -> None:
    """For peft's `from_pretrained`."""
    peft = sys.modules["peft"]
    # peft picks the adapter's tensors from these, and may add resized embeddings.
    state = model.state_dict()
    picked = {id(tensor) for tensor in peft.get_peft_model_state_dict(model, state).values()}
    state = {name: values_of(one) if id(one) in picked else one for name, one in state.items()}
    model.save_pretrained(str(folder), state_dict=state)


@torch.no_grad()
def _merged(model: Any, scratch: Path) -> Any:
    """The base model. Each merged weight waits in `scratch`, so that they do not fill memory."""
    if not hasattr(model.base_model, "merge_and_unload"):
        raise InputError("This kind of adapter cannot be merged. Add --adapter.")
    layer_kind = sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer
    layers = [module for module in model.modules() if isinstance(module, layer_kind)]
    for number, layer in enumerate(layers):
        base = layer.get_base_layer()
        weights = dict(base.named_parameters(recurse=False))
        for name, weight in weights.items():  # Merging into a tied weight would change its twin.
            setattr(base, name, nn.Parameter(weight.detach().clone(), requires_grad=False))
        layer.merge()
        merged = dict(base.named_parameters(recurse=False))
        if any(isinstance(weight, Deferred) for weight in weights.values()):
            write_tensors(file := scratch / f"{number}.safetensors", merged)
            for name, stored in open_tensors(file).items():
                setattr(base, name, nn.Parameter(stored, requires_grad=False))
    with warnings.catch_warnings(action="ignore"):  # that the layers are merged already
        return model.merge_and_unload()


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    if others := [name for name, value in state.items() if not is_storable(value)]:
        raise InputError(
            f"A safetensors file cannot hold {others[0]}. Define the task's export_model()."
        )
    return state


def _save_pretrained(model: Any, folder: Path) -> None:
    """What `model.save_pretrained` does, which would need all weights in memory."""
    from transformers.core_model_loading import revert_weight_conversion

    state = _tensors_of(model)
    ties = {name: twin for name, twin in model.all_tied_weights_keys.items() if name in state}
    if all(state[name] is state.get(twin) for name, twin in ties.items()):
        state = {name: tensor for name, tensor in state.items() if name not in ties}
    else:  # An adapter has changed one of the two.
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    model.save_pretrained(folder, state_dict={})  # for the configs, and any code of the model's
    for placeholder in folder.glob("model*.safetensors*"):
        placeholder.unlink()
    state = {name: tensor.detach() for name, tensor in state.items()}
    _write_in_parts(folder, revert_weight_conversion(model, state))

    with pretrained_weights_deferred():
        _, report = type(model).from_pretrained(folder, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"transformers would not find {missing[0]} in what was exported. Define the task's "
            "export_model(), and call model.save_pretrained() there."
        )


def _write_in_parts(folder: Path, tensors: dict[str, Tensor]) -> None:
    total = sum(map(size_of, tensors.values()))
    if total <= LARGEST_FILE:
        write_tensors(folder / FILE, tensors, {"format": "pt"})
        return
    parts: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if size_of(tensor) > room or not parts:
            parts.append({})
            room = LARGEST_FILE
        parts[-1][name] = tensor
        room -= size_of(tensor)
    files = {
        folder / f"model-{number:05d}-of-{len(parts):05d}.safetensors": part
        for number, part in enumerate(parts, 1)
    }
    for file, part in files.items():
        write_tensors(file, part, {"format": "pt"})
    write_index(folder / FILE, files, {})
