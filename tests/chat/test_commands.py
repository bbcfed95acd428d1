"""task=chat and task=preference as a user runs them, beside plain loops."""

import copy
import json
import math
import shutil
import signal

import pytest
import torch
from chat import tiny

import support
from support import local, result

pytestmark = pytest.mark.slow

LORA = "model.lora={r:4,lora_alpha:8,target_modules:[q_proj,v_proj]}"
FSDP = "train.strategy=fsdp"


@pytest.fixture
def train(base, files):
    def start(folder, task, ranks, *more, steps=3, model=base):
        keys = [f"task={task}", files[task], f"model.name={model}", "task.held_out=0.15"]
        keys += [*tiny.PLAIN, "train.batch_size=12", "train.micro_batch_tokens=300"]
        return support.train(folder, *keys, *local(ranks), f"train.max_steps={steps}", *more)

    return start


def losses(folder):
    return [line["train/loss"] for line in support.lines(folder / "metrics.jsonl")]


def export(run, folder, *more):
    return support.Process("muster", "export", run, folder, *more)


def judge(task, model, reference=None):
    """The plain loss of the training records, and of the held-out ones."""
    encoder = tiny.tokenizer()
    if task == "chat":
        return lambda part=slice(12): tiny.chat_loss(model, encoder, tiny.chats(14)[part])
    reference = reference or copy.deepcopy(model)
    return lambda part=slice(12): tiny.dpo_loss(model, reference, encoder, tiny.pairs(14)[part])


@pytest.mark.parametrize("task", ["chat", "preference"])
@pytest.mark.parametrize(
    ("ranks", "more"),
    [(1, ["train.activation_checkpointing=true"]), (3, ["train.workers=1"]), (2, [FSDP])],
)
def test_losses_and_weights_are_a_plain_loops(tmp_path, train, base, task, ranks, more):
    run = train(tmp_path / "run", task, ranks, *more)
    model = tiny.load(base)
    loss_of = judge(task, model)
    expected = tiny.plain_losses(model, loss_of, 3)
    assert "padded" not in run.ok().output
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=2e-5)
    held_out = loss_of(slice(12, None)).item()
    assert result(tmp_path / "run")["metrics"]["loss"] == pytest.approx(held_out, abs=2e-5)
    assert support.weights(tmp_path / "run").keys() == model.state_dict().keys()

    sharded = ["eval.strategy=fsdp", "eval.batch_size=1"] * (FSDP in more)
    support.evaluate(tmp_path / "e", f"checkpoint={tmp_path}/run", *local(ranks), *sharded).ok()
    assert result(tmp_path / "e")["metrics"]["loss"] == pytest.approx(held_out, abs=2e-5)
    assert [one["id"] for one in support.lines(tmp_path / "e/predictions.jsonl")] == [12, 13]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_model_that_cannot_be_packed_is_padded(tmp_path, train, strategy):
    layers = {"layer_types": ["conv", "full_attention"]}
    folder = tiny.save(tmp_path / "model", "lfm2", **layers)
    run = train(tmp_path / "run", "chat", 2, f"train.strategy={strategy}", model=folder)
    model = tiny.load(folder)
    expected = tiny.plain_losses(model, judge("chat", model), 3)
    assert "batches are padded" in run.ok().output
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("task", ["chat", "preference"])
def test_exact_mode_stops_and_goes_on_on_other_ranks(tmp_path, train, task):
    keys = "train.exact=true", "train.batch_size=10"
    whole = train(tmp_path / "whole", task, 1, *keys, steps=40)
    first = train(tmp_path / "run", task, 3, *keys, steps=40)
    support.wait_until(lambda: losses(tmp_path / "run") or first.code is not None)
    first.signal(signal.SIGTERM)
    assert first.wait().code == 75, first.output
    assert "Continuing" in support.train(None, f"resume={tmp_path}/run", *local(2)).ok().output
    whole.ok()
    assert support.weights(tmp_path / "run") == support.weights(tmp_path / "whole")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_under_lora_the_reference_is_the_base(tmp_path, train, base, strategy):
    import peft

    keys = LORA, f"train.strategy={strategy}"
    train(tmp_path / "run", "preference", 2, *keys, steps=1).ok()
    state = json.loads(next(tmp_path.glob("run/checkpoints/step_*/state.json")).read_text())
    assert state["state"]["origin"] is None  # no frozen model
    export(tmp_path / "run", tmp_path / "adapter", "--adapter").ok()
    train(tmp_path / "run", "preference", 2, *keys).ok()

    model = peft.PeftModel.from_pretrained(tiny.load(base), tmp_path / "adapter", is_trainable=True)
    expected = tiny.plain_losses(model, judge("preference", model, tiny.load(base)), 2)
    assert losses(tmp_path / "run") == pytest.approx([math.log(2), *expected], abs=2e-5)
    assert expected[0] < math.log(2) - 1e-3


@pytest.mark.parametrize("first", [[], [LORA]])
@pytest.mark.parametrize("second", [[], [LORA, FSDP]])
def test_preference_starts_from_a_chat_run(tmp_path, train, first, second):
    train(tmp_path / "sft", "chat", 1, *first).ok()
    export(tmp_path / "sft", tmp_path / "merged").ok()
    source = tmp_path / "sft"
    if first and not second:
        refused = train(tmp_path / "no", "preference", 1, f"train.init_from={source}")
        refused.fails("has LoRA adapters", "muster export")
        source = tmp_path / "merged"
    run = train(tmp_path / "dpo", "preference", 2, f"train.init_from={source}", *second).ok()
    assert "does not fit" not in run.output
    assert losses(tmp_path / "dpo")[0] == pytest.approx(math.log(2), abs=1e-6)

    export(tmp_path / "dpo", tmp_path / "final").ok()
    support.evaluate(tmp_path / "e", f"checkpoint={tmp_path}/dpo").ok()
    loss_of = judge("preference", tiny.load(tmp_path / "final"), tiny.load(tmp_path / "merged"))
    expected = pytest.approx(loss_of(slice(12, None)).item(), abs=1e-4)
    assert result(tmp_path / "dpo")["metrics"]["loss"] == expected
    assert result(tmp_path / "e")["metrics"]["loss"] == expected


def test_a_reference_that_has_changed_is_named(tmp_path, train, base):
    start = shutil.copytree(base, tmp_path / "start")
    keys = "preference", 1, f"train.init_from={start}"
    train(tmp_path / "run", *keys, steps=1).ok()
    tiny.save(start, initializer_range=0.1)
    train(tmp_path / "run", *keys).fails("frozen reference", "train.init_from")
    shutil.rmtree(start)
    train(tmp_path / "run", *keys).fails("weights that the run started from")
    shutil.copytree(base, start)
    train(tmp_path / "run", *keys).ok()


@pytest.mark.parametrize("more", [[LORA], [], [LORA, FSDP], [FSDP]])
def test_init_from_takes_an_adapters_folder(tmp_path, train, base, more):
    import peft

    options = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
    model = peft.get_peft_model(
        tiny.load(base), peft.LoraConfig(**options, init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    start = f"train.init_from={tmp_path}/adapter"
    run = train(tmp_path / "run", "chat", 2, start, *more, steps=2).ok()
    assert "does not fit" not in run.output
    if LORA not in more:
        model = model.merge_and_unload().requires_grad_(True)
    expected = tiny.plain_losses(model, judge("chat", model), 2)
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=2e-5)
    if more == [LORA]:
        train(tmp_path / "a", "chat", 1, start, LORA.replace(":8", ":16")).fails("lora_alpha=8")
        train(tmp_path / "b", "chat", 1, start, LORA.replace("v_", "k_")).fails("target_modules")


def test_an_adapter_that_rewrites_its_base_exports_only_merged(tmp_path, train, base):
    pissa = LORA.replace("{", "{init_lora_weights:pissa_niter_4,")
    train(tmp_path / "run", "preference", 1, pissa).ok()
    assert losses(tmp_path / "run")[0] == pytest.approx(math.log(2), abs=1e-5)
    export(tmp_path / "run", tmp_path / "adapter", "--adapter").fails("pissa", "Leave out")
    export(tmp_path / "run", tmp_path / "merged").ok()
    loss = judge("preference", tiny.load(tmp_path / "merged"), tiny.load(base))(slice(12, None))
    assert result(tmp_path / "run")["metrics"]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    train(tmp_path / "no", "chat", 1, pissa, f"train.init_from={base}").fails("model.name")


@pytest.mark.parametrize("task", ["chat", "preference"])
def test_qlora_goes_on_evaluates_and_exports(tmp_path, train, base, task):
    import peft
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    def quantized():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return AutoModelForCausalLM.from_pretrained(base, quantization_config=config)

    keys = LORA, "model.bits=4", "train.exact=true"
    whole = train(tmp_path / "whole", task, 1, *keys)
    train(tmp_path / "run", task, 2, *keys, steps=1).ok()
    train(tmp_path / "run", task, 1, *keys).ok()
    whole.ok()
    assert support.weights(tmp_path / "run") == support.weights(tmp_path / "whole")
    expected = pytest.approx(result(tmp_path / "run")["metrics"]["loss"], abs=1e-4)
    support.evaluate(tmp_path / "e", f"checkpoint={tmp_path}/run", *local(2)).ok()
    assert result(tmp_path / "e")["metrics"]["loss"] == expected

    export(tmp_path / "run", tmp_path / "adapter", "--adapter").ok()
    export(tmp_path / "run", tmp_path / "merged").ok()
    adapted = peft.PeftModel.from_pretrained(quantized(), tmp_path / "adapter").train()
    for model in adapted, tiny.load(tmp_path / "merged"):
        assert judge(task, model, quantized().train())(slice(12, None)).item() == expected
    train(tmp_path / "no", task, 2, LORA, "model.bits=4", FSDP).fails("quantized", "ddp")


def test_the_export_chats_as_the_evaluation_did(tmp_path, train):
    from transformers import pipeline

    template = tmp_path / "my template.jinja"
    template.write_text(
        tiny.CHATML.replace("m.role", "m.role | upper").replace("assistant", "ASSISTANT")
    )
    keys = f"task.template='{template}'", "task.generate=60", "optim.lr=0.3"
    train(tmp_path / "run", "chat", 1, *keys, steps=60).ok()
    template.unlink()
    support.evaluate(tmp_path / "e", f"checkpoint={tmp_path}/run").ok()
    export(tmp_path / "run", tmp_path / "out").ok()
    answer = pipeline("text-generation", tmp_path / "out")
    assert answer.tokenizer.encode("<|im_end|>")[0] in answer.model.generation_config.eos_token_id
    for one in support.lines(tmp_path / "e/predictions.jsonl"):
        assert one["prompt"].endswith("<|im_start|>ASSISTANT\n")
        (chat,) = answer(tiny.chats(14)[one["id"]][:-1], max_new_tokens=60, do_sample=False)
        assert chat["generated_text"][-1]["content"].strip() == one["generated"].strip()


def test_bf16_and_fp16_stay_near_fp32(tmp_path, train, base):
    model = tiny.load(base)
    with torch.no_grad():
        expected = judge("chat", model)().item()
    ways = ["train.precision=bf16", FSDP], ["train.precision=fp16"], ["model.dtype=bfloat16", LORA]
    for number, keys in enumerate(ways):
        assert "padded" not in train(tmp_path / f"{number}", "chat", 2, *keys, steps=1).ok().output
        assert losses(tmp_path / f"{number}") == pytest.approx([expected], abs=0.02)


@pytest.mark.parametrize("task", ["chat", "preference"])
def test_muster_check_passes(base, files, task):
    keys = f"task={task}", files[task], f"model.name={base}", "train.batch_size=6"
    support.muster("check", *keys).ok()


@pytest.mark.parametrize("name", ["alpaca.json", "messages.jsonl", "sharegpt.json", "pairs.json"])
def test_a_published_file_trains_goes_on_and_exports(tmp_path, base, name):
    if not (file := support.SHARED / "chat" / name).exists():
        pytest.skip("the public chat files are not here")
    task = ["task=preference", f"data.pairs={file}"]
    if name != "pairs.json":
        task = ["task=chat", f"data.chats={file}"]
    run = support.train(tmp_path / "run", *task, f"model.name={base}", "train.max_steps=1").ok()
    assert "were cut at task.context=1024" in run.output
    assert "assistant\\n[[" in run.output
    support.train(None, f"resume={tmp_path}/run", "train.max_steps=2", *local(2)).ok()
    export(tmp_path / "run", tmp_path / "out").ok()
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == tiny.CHATML
