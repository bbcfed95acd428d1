"""Packed rows give the losses and gradients of each row alone, on transformers' own models."""

import numpy as np
import pytest
import torch
from chat import tiny

from muster.data.dialogues import Row
from muster.tasks import packing
from muster.tasks.packing import Packed, Runner

WINDOW = {"sliding_window": 5, "head_dim": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# The architecture, its options, and whether it is packed.
MODELS = [
    ("llama", {}, True),
    ("llama", {"tie_word_embeddings": True}, True),
    ("gpt2", {}, True),
    ("mistral", WINDOW, True),
    ("mixtral", EXPERTS, True),
    ("qwen3", {"head_dim": 8}, True),
    ("gemma2", WINDOW | {"final_logit_softcapping": 2.0}, False),
    ("gemma3_text", WINDOW, True),
    ("cohere", {"logit_scale": 0.3}, True),
    ("granite", {"logits_scaling": 3.0}, True),
    ("phi", {}, True),
    ("gpt_neox", {}, True),
    ("llama4_text", EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 64}, True),
    ("bloom", {}, False),
    ("mamba", {}, False),
    ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ("gpt_oss", WINDOW | EXPERTS, False),
]


def rows(*lengths):
    draw = np.random.default_rng(0)
    return [Row(draw.integers(256, size=n), np.arange(n) >= n // 2, 0) for n in lengths]


def plain_losses(model, row):
    tokens = torch.tensor(row.tokens)
    logits = model(tokens[None]).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")[row.learnt[1:]]


def gradients(model, loss):
    found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([one.flatten() for one in found])


@pytest.mark.parametrize(("kind", "options", "packs"), MODELS)
def test_each_row_is_as_if_alone(monkeypatch, kind, options, packs):
    monkeypatch.setattr(packing, "CHUNK", 7)
    model = tiny.model(kind, **options).eval()
    batch = rows(13, 2, 22, 7)
    expected = torch.cat([plain_losses(model, row) for row in batch])
    gradient = gradients(model, expected.sum())
    runner = Runner()
    with torch.no_grad():
        runner.fit(model, batch[0])
    assert (runner.packs, runner.chunks) == (packs, True)
    for reduction in ("none", "sum"):
        found = runner.losses(model, Packed.of(batch), reduction)
        torch.testing.assert_close(found, expected if found.ndim else expected.sum())
        assert (gradients(model, found.sum()) - gradient).norm() < 1e-4 * gradient.norm()
    torch.testing.assert_close(plain_losses(model, batch[0]), expected[:7])  # It is not spoilt.


def test_logits_that_a_model_changes_are_taken_from_it():
    model = tiny.model().eval()
    model.register_forward_hook(lambda _, inputs, out: type(out)(logits=out.logits.sin()))
    runner = Runner()
    batch = rows(9, 4)
    with torch.no_grad():
        runner.fit(model, batch[0])
        expected = torch.cat([plain_losses(model, row) for row in batch])
        torch.testing.assert_close(runner.losses(model, Packed.of(batch)), expected)
    assert not runner.chunks


def test_the_faintest_leak_is_found():
    model = tiny.model().eval()
    model.model.norm.register_forward_hook(lambda _, inputs, out: out + 1e-9 * out.cumsum(1))
    runner = Runner()
    with torch.no_grad():
        runner.fit(model, *rows(9))
    assert not runner.packs


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_the_full_logits_are_never_held(precision):
    model = tiny.model(vocab_size=5000).eval()
    runner = Runner()
    batch = rows(*[100] * 20)
    with torch.no_grad():
        runner.fit(model, batch[0])
    with torch.profiler.profile(profile_memory=True) as profile:
        with torch.autocast("cpu", enabled=precision != torch.float32):
            loss = runner.losses(model, Packed.of(batch), "sum")
        loss.backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= packing.CHUNK * 5000 * 4
