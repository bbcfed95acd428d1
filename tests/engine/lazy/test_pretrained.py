"""Hugging Face models in shards, from `from_pretrained` to `muster export`."""

import shutil

import pytest
import torch
import transformers
from engine.toys import assert_close, column
from peft import AutoPeftModelForCausalLM
from tasks.test_language_model import TEXT, reference_loss
from tokenizers.pre_tokenizers import ByteLevel

import support
from muster.app import export
from muster.engine import InputError, Task
from muster.engine.checkpoint import exporting
from muster.engine.lazy.building import construct, materialize
from muster.engine.lazy.deferred import Deferred, source_of
from muster.tasks.language_model import LanguageModel, causal_lm
from support import lines, local, result

SIZES = {"vocab_size": 257, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pretrained")]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """It has RoPE and tied weights, lies in several files of bf16, and often ends its text."""
    folder = tmp_path_factory.mktemp("llama")
    letters = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer({letter: n for n, letter in enumerate(letters)}, [])
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, initializer_range=0.5)
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    model.generation_config.eos_token_id = list(range(0, 257, 7))
    model.save_pretrained(folder, max_shard_size=4000)
    (folder / "text.txt").write_text(TEXT, "utf-8")
    return folder


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUSTER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def built(factory, in_shards):
    torch.manual_seed(1)
    return construct(Task(), factory, in_shards)


def with_more_tokens(folder):
    model = causal_lm(folder)
    model.resize_token_embeddings(260)
    return model


def with_a_new_head(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)


def with_surgery(folder):
    model = causal_lm(folder).to(torch.float64)
    first, second = model.model.layers
    second.mlp.load_state_dict(first.mlp.state_dict())
    first.mlp.up_proj.weight.data[0] = 1
    model.extra = torch.nn.Linear(16, 16)
    model.extra.weight.data = first.self_attn.q_proj.weight.data
    model.register_buffer("mean", torch.tensor(model.model.norm.weight.detach().numpy().mean()))
    return model


FACTORIES = {
    "plain": causal_lm,
    "lora": lambda folder: causal_lm(folder, LORA),
    "bf16": lambda folder: causal_lm(folder, LORA, "bfloat16"),
    "dora": lambda folder: causal_lm(folder, LORA | {"use_dora": True}),
    "pissa": lambda folder: causal_lm(folder, LORA | {"init_lora_weights": "pissa"}),
    "more tokens": with_more_tokens,
    "new head": with_a_new_head,
    "surgery": with_surgery,
}


@pytest.mark.parametrize("name", FACTORIES)
def test_a_deferred_model_equals_the_ordinary_one(llama, name):
    ordinary, deferred = (built(lambda: FACTORIES[name](str(llama)), way) for way in (False, True))
    assert all(source_of(p) for key, p in deferred.named_parameters() if "k_proj" in key)
    materialize(deferred)
    for list_of in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        ours, theirs = dict(list_of(deferred)), dict(list_of(ordinary))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        assert [(type(t), t.requires_grad) for t in ours.values()] == [
            (type(t), t.requires_grad) for t in theirs.values()
        ]


def test_experts_are_joined_only_when_they_are_read(tmp_path):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=3)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    model = built(lambda: causal_lm(str(tmp_path)), True)
    assert all(map(source_of, model.parameters()))
    (tmp_path / "out").mkdir()
    exporting.save_model(model, tmp_path / "out")
    expected = causal_lm(str(tmp_path)).state_dict()
    torch.testing.assert_close(causal_lm(str(tmp_path / "out")).state_dict(), expected)


def test_a_model_that_the_task_keeps_is_an_ordinary_one(llama):
    kept = []

    def factory():
        kept.append(causal_lm(str(llama)))
        return causal_lm(str(llama))

    assert all(map(source_of, built(factory, True).parameters()))
    assert not any(isinstance(parameter, Deferred) for parameter in kept[0].parameters())


def train(folder, ranks, llama, *overrides):
    options = f"model.name={llama}", f"data.text={llama}/text.txt", "task.context=24"
    options += "task.prompt=8", "task.generate=12", "eval.batch_size=2", "train.max_steps=4"
    options += "model.lora.fan_in_fan_out=false", "model.lora.lora_dropout=0", "optim.lr=0.02"
    options += "train.strategy=fsdp", "train.log_every=1"
    return support.train(folder, "experiment=lora", *local(ranks), *options, *overrides)


@pytest.fixture(scope="module")
def run(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("run")
    train(folder, 3, llama).ok()
    return folder


def test_lora_and_generation_equal_one_ranks(run, llama, tmp_path):
    train(tmp_path / "alone", 1, llama).ok()
    assert_close(run, tmp_path / "alone", 1e-3)
    assert column(run) == pytest.approx(column(tmp_path / "alone"), rel=1e-4)
    for ranks in (1, 3):
        options = f"checkpoint={run}", "eval.strategy=fsdp", *local(ranks)
        support.evaluate(tmp_path / str(ranks), *options).ok()
    one, many = (lines(tmp_path / name / "predictions.jsonl") for name in "13")
    assert one == many and len({len(row["generated"]) for row in one}) > 2
    assert result(tmp_path / "3")["metrics"] == result(run)["metrics"]


def held_out_loss(model, folder, llama):
    task = LanguageModel(str(folder), str(llama / "text.txt"))  # with the exported tokenizer
    return reference_loss(model, task.parts[1][""], 24)


def test_transformers_and_peft_load_what_is_exported(run, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "LARGEST_FILE", 10000)
    export.main([str(run), str(tmp_path / "merged")])
    assert (tmp_path / "merged" / "model.safetensors.index.json").exists()
    export.main([str(run), str(tmp_path / "adapter"), "--adapter"])
    loaders = {"merged": transformers.AutoModelForCausalLM, "adapter": AutoPeftModelForCausalLM}
    for name, loader in loaders.items():
        options = {"dtype": torch.float32} if name == "adapter" else {}
        loss = held_out_loss(
            loader.from_pretrained(tmp_path / name, **options), tmp_path / name, llama
        )
        assert loss == pytest.approx(result(run)["metrics"]["loss"], rel=1e-5)
    with pytest.raises(InputError, match="is not empty"):
        export.main([str(run), str(tmp_path / "merged")])
    with pytest.raises(InputError, match="does not exist"):
        export.main([str(run / "typo"), str(tmp_path / "nothing")])
    assert not (tmp_path / "nothing").exists()


@pytest.mark.parametrize(
    "more", [{"target_modules": ["lm_head"]}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}]
)
def test_merging_keeps_the_models_outputs(llama, tmp_path, more):
    def factory():
        model = causal_lm(str(llama), LORA | more)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1
        return model.eval()

    exporting.save_model(built(factory, True), tmp_path)
    tokens = torch.arange(9)[None]
    expected = built(factory, False)(tokens).logits
    torch.testing.assert_close(causal_lm(str(tmp_path))(tokens).logits, expected, atol=1e-3, rtol=0)


def test_frozen_weights_stay_in_bf16(run, llama, tmp_path):
    train(tmp_path, 2, llama, "model.dtype=bfloat16", "train.precision=bf16").ok()
    types = {"lora_" in name: stored["dtype"] for name, stored in support.weights(tmp_path).items()}
    assert types == {True: "F32", False: "BF16"}
    assert column(tmp_path) == pytest.approx(column(run), rel=0.03)


def test_an_untied_embedding_and_head_are_blocks(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "untied", ignore=shutil.ignore_patterns("model*"))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    model.save_pretrained(folder)
    blocks = [model.model.embed_tokens, *model.model.layers, model.lm_head]
    assert LanguageModel(str(folder)).blocks(model) == blocks
    train(tmp_path / "alone", 1, folder, "task.generate=0").ok()
    options = "task.generate=0", "train.activation_checkpointing=true"
    train(tmp_path / "sharded", 2, folder, *options).ok()
    for key in ("train/loss", "eval/loss"):
        expected = column(tmp_path / "alone", key)
        assert column(tmp_path / "sharded", key) == pytest.approx(expected, rel=1e-5)
