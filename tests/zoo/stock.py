"""Tiny copies of transformers' own architectures: one task for all, and a plain loop to judge it.

A case is `KIND:MODEL_TYPE`, or `KIND:MODEL_TYPE:PeftConfig`, such as `causal:llama:LoraConfig`.
"""

import os
import signal
from dataclasses import dataclass

import torch
import transformers

from muster.engine import Task

STEPS, STOP, EVERY, RATE, SAMPLES = 4, 2, 2, 0.02, 4
KINDS = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "image": "AutoModelForImageClassification",
    "audio": "AutoModelForAudioClassification",
}
SMALL = {
    32: "hidden_size d_model n_embd dim embedding_size intermediate_size ffn_dim d_ff n_inner"
    " hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size emb_dim"
    " shared_expert_intermediate_size word_embed_proj_dim image_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers"
    " num_decoder_layers num_attention_heads num_heads n_head n_heads num_key_value_heads"
    " encoder_attention_heads decoder_attention_heads num_experts_per_tok eos_token_id",
    4: "num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv",
    8: "rotary_dim",
    64: "vocab_size",
    0: "pad_token_id decoder_start_token_id",
    1: "bos_token_id",
}
STAGES = {"hidden_sizes": 32, "depths": 1, "num_heads": 2, "num_attention_heads": 2, "conv_dim": 16}
DERIVED = "hidden_size", "num_layers"
STAGED = {"embed_dim": 8, "window_size": 1, "embedding_size": 32}
NOISE = "drop", "jitter", "mask_time_prob"  # Without these, no two ways of running draw otherwise.
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
LINEAR = {"target_modules": "all-linear"}
ADAPTERS = {
    "AdaLoraConfig": LINEAR | {"total_step": 100},
    "AdaptionPromptConfig": {"adapter_len": 3, "adapter_layers": 1, "task_type": "CAUSAL_LM"},
    "C3AConfig": LINEAR | {"block_size": 8},
    "DoraConfig": LINEAR | {"use_dora": True},
    "MissConfig": LINEAR | {"r": 8},
    "PrefixTuningConfig": PROMPT,
    "PromptEncoderConfig": PROMPT | {"encoder_hidden_size": 8},
    "PromptTuningConfig": PROMPT,
    "RoadConfig": LINEAR | {"group_size": 8},
    "ShiraConfig": LINEAR | {"r": 2},
    "TrainableTokensConfig": {"token_indices": [5, 9, 30]},
    "VBLoRAConfig": LINEAR | {"vector_length": 8},
    "WaveFTConfig": LINEAR | {"n_frequency": 64},
}


def fix_statistics(norm):
    """Live statistics would follow the number of ranks, as they do in plain DDP."""
    norm.eval()
    norm.train = lambda mode=True: None


def small_config(model_type):
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    options = {key: size for size, keys in SMALL.items() for key in keys.split() if key in defaults}
    for key, value in defaults.items():
        if isinstance(value, float) and any(word in key for word in NOISE):
            options[key] = 0.0
        elif isinstance(value, list | tuple) and key in STAGES:
            options[key] = [STAGES[key]] * len(value)
    if "depths" in defaults:  # Its other sizes follow from its stages.
        options = {key: size for key, size in options.items() if key not in DERIVED}
        options |= {key: size for key, size in STAGED.items() if key in defaults}
    return transformers.AutoConfig.for_model(model_type, **options)


def model(case):
    kind, model_type, *adapter = case.split(":")
    with torch.random.fork_rng():
        torch.manual_seed(3)
        built = getattr(transformers, KINDS[kind]).from_config(small_config(model_type)).float()
        if adapter:
            import peft

            config = getattr(peft, adapter[0].replace("Dora", "Lora"))
            built = peft.get_peft_model(built, config(**ADAPTERS.get(adapter[0], LINEAR)))
    for module in built.modules():
        if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            fix_statistics(module)
    return built


def samples(case):
    generator = torch.Generator().manual_seed(1)
    kind = case.split(":")[0]
    if kind in ("image", "audio"):
        name, shape = (
            ("pixel_values", (3, 32, 32)) if kind == "image" else ("input_values", (1600,))
        )
        return [{name: torch.randn(shape, generator=generator)} for _ in range(SAMPLES)]
    found = []
    for number in range(SAMPLES):  # padded, as real batches are
        mask = (torch.arange(8) < 8 - number).long()
        tokens = torch.randint(3, 64, (8,), generator=generator) * mask
        found.append({"input_ids": tokens, "attention_mask": mask})
        if kind == "seq2seq":
            found[-1]["decoder_input_ids"] = tokens
    return found


def losses(net, batch):
    """One number a sample. It uses the hidden states too, as distillation does."""
    output = net(**batch, output_hidden_states=True)
    states = output.get("hidden_states") or output.get("decoder_hidden_states") or ()
    total = (output.logits.float() - 1).square().flatten(1).mean(1)
    return total + sum(state.float().tanh().square().flatten(1).mean(1) for state in states)


@dataclass
class Zoo(Task):
    case: str

    def train_data(self):
        return samples(self.case)

    eval_data = train_data

    def loss(self, model, batch):
        each = losses(model, batch)
        return each.sum(), len(each)

    def after_step(self, model, step):
        if step.number == STOP and os.environ.get("STOP"):
            os.kill(os.getpid(), signal.SIGTERM)

    def predict(self, model, batch):
        return [{"error": error} for error in losses(model, batch)]

    def score(self, predictions, data):
        return {"error": sum(one["error"] for one in predictions)}


def plain(case):
    """The error before and after training. Each step takes all samples, so no order matters."""
    net = model(case)
    batch = torch.utils.data.default_collate(samples(case))
    optimizer = torch.optim.SGD(net.parameters(), lr=RATE)
    with torch.no_grad():
        before = float(losses(net.eval(), batch).sum())
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses(net.train(), batch).mean().backward()
        optimizer.step()
    with torch.no_grad():
        return before, float(losses(net.eval(), batch).sum())
