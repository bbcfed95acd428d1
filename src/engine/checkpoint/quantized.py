"""What a model needs whose weights bitsandbytes has quantized, as for QLoRA."""

import sys
from typing import Any

from torch import nn

from muster.engine.lazy.deferred import values_of
from muster.errors import InputError


def layers_of(model: nn.Module, kind: str) -> dict[str, Any]:
    """The layers of one of bitsandbytes' classes, by name."""
    layer = getattr(sys.modules.get("bitsandbytes.nn"), kind, ())
    return {name: one for name, one in model.named_modules() if isinstance(one, layer)}


def prepare(model: nn.Module, in_shards: bool) -> None:
    """Raises if it cannot run so. It leaves other models alone."""
    layers = layers_of(model, "Linear4bit")
    if in_shards and (found := [*layers, *layers_of(model, "Linear8bitLt")]):
        raise InputError(
            f"{found[0]} is quantized, and cannot be sharded. Set train.strategy=ddp, and "
            "eval.strategy=ddp."
        )
    for layer in layers.values():
        # On some CPUs an evaluation would repack the weights, into a form that cannot train.
        layer.support_avx512bf16_for_cpu = False


def load_scales(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Gives 4-bit layers their scales, which they save but do not load. Returns the rest."""
    layers = layers_of(model, "Linear4bit")
    scales: dict[str, dict[str, Any]] = {}
    rest = {}
    for key, value in state.items():
        name, _, part = key.partition(".weight.")
        if part and name in layers:
            scales.setdefault(name, {})[part] = values_of(value)
        else:
            rest[key] = value
    for name, parts in scales.items():
        weight = layers[name].weight
        weight.quant_state = type(weight.quant_state).from_dict(parts, weight.device)
        layers[name].quant_state = weight.quant_state
    return rest


def dequantized(adapted: Any) -> Any:
    """The peft model on a base of floats. Merging into a quantized one would round the adapter."""
    if not getattr(adapted.get_base_model(), "is_quantized", False):
        return adapted
    peft = sys.modules["peft"]
    state = peft.get_peft_model_state_dict(adapted)
    config = adapted.active_peft_config
    base = adapted.unload()
    base = base.dequantize(base.dtype)
    # It would otherwise be wrapped, and saved, as if it were still quantized.
    vars(base).update(is_loaded_in_4bit=False, is_loaded_in_8bit=False)
    config.init_lora_weights = True
    adapted = peft.get_peft_model(base, config)
    peft.set_peft_model_state_dict(adapted, state)
    return adapted
