"""A published model goes all the way in shards, and comes out for plain transformers."""

import math

import pytest
import torch
from engine.toys import checkpoints
from transformers import AutoModelForCausalLM, AutoTokenizer

import support
from muster.app import export
from support import lines, local, result, wait_until

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The keeper of the north light counts eleven grey herons, and writes each one in her book."
CONTEXT = 8


def perplexity(model, tokens):
    windows = [tokens[:, n : n + CONTEXT + 1] for n in range(0, tokens.numel() - 1, CONTEXT)]
    with torch.no_grad():
        total = sum(model(one, labels=one).loss.item() * (one.numel() - 1) for one in windows)
    return math.exp(total / (tokens.numel() - 1))


@pytest.mark.slow
def test_it_is_tuned_killed_continued_and_exported(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_CACHE", str(tmp_path / "cache"))
    original = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    run = tmp_path / "run"
    text = tmp_path / "text.txt"
    text.write_text(TEXT)
    options = "experiment=lora", f"model.name={NAME}", "model.lora.fan_in_fan_out=false"
    options += f"data.text={text}", f"data.eval_text={text}", f"task.context={CONTEXT}"
    options += "eval.batch_size=2", "schedule=constant"
    options += "train.strategy=fsdp", "train.batch_size=3", "train.max_steps=3", "optim.lr=3e-3"
    options += ("train.checkpoint_every=1",)
    first = support.train(run, *options, *local(3))
    wait_until(lambda: checkpoints(run) or first.code is not None, 900)
    first.kill()
    assert "Continuing from step" in support.train(run, *options, *local(2)).ok(900).stdout
    export.main([str(run), str(tmp_path / "exported")])

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "exported")
    tokens = tokenizer(TEXT, add_special_tokens=False, return_tensors="pt").input_ids
    ours = result(run)["metrics"]["perplexity"]
    theirs = perplexity(model, tokens)
    print(f"Perplexity: {ours} in the run, {theirs} from the export")
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours < 0.9 * perplexity(original, tokens)

    generating = f"checkpoint={run}", "eval.strategy=fsdp", "task.prompt=4", "task.generate=3"
    support.evaluate(tmp_path / "scored", *generating, *local(2)).ok(900)
    predictions = lines(tmp_path / "scored" / "predictions.jsonl")
    assert len(predictions) == math.ceil((tokens.numel() - 1) / CONTEXT)
    for number, prediction in enumerate(predictions[:-1]):  # The last prompt may be shorter.
        prompt = tokens[:, number * CONTEXT :][:, :4]
        expected = model.generate(prompt, max_new_tokens=3, do_sample=False)[0, 4:]
        assert prediction["generated"] == tokenizer.decode(expected, skip_special_tokens=True)
