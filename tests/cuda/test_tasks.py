"""Each shipped task and example trains, saves, goes on, evaluates and exports on CUDA."""

import pytest
from chat import tiny
from coco import made
from cuda import null_gpus as gpus
from gpu import shipped

import support
from support import ROOT

FSDP = "train.strategy=fsdp"
BF16 = "train.precision=bf16"
EXACT = "train.exact=true"


def chats(folder, task):
    records = tiny.pairs(8) if task == "pairs" else [{"messages": one} for one in tiny.chats(8)]
    file = tiny.write(folder / "records.jsonl", records)
    return f"model.name={tiny.save(folder / 'model')} data.{task}={file}"


def detection(folder):
    detector, _ = shipped.detector_and_segmenter(folder)
    task = "task=detection task._target_=subjects.AnyBoxes"
    return f"{task} {shipped.photos(folder)} model.name={detector}"


def region_caption(folder):
    encoder, decoder = made.tiny_captioner(folder)
    task = f"task=region_caption {shipped.photos(folder)} task.meteor=false task.max_tokens=2"
    return f"{task} model.encoder={encoder} model.decoder={decoder}"


def finetune(folder):
    import transformers as hf
    from PIL import Image

    for number, name in enumerate(f"{a}/{b}" for a in ("train", "val", "test") for b in "xy" * 2):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 40), (20 * number, 0, 0)).save(folder / name / f"{number}.png")
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    hf.ResNetForImageClassification(config).save_pretrained(folder / "model")
    hf.ConvNextImageProcessorPil().save_pretrained(folder / "model")
    return f"task=finetune data.folder={folder} model.name={folder}/model"


TASKS = {
    "digits": lambda folder: "task=digits",
    "language_model": lambda folder: f"task=language_model {shipped.language_model(folder)}",
    "chat": lambda folder: f"task=chat {chats(folder, 'chats')}",
    "preference": lambda folder: f"task=preference {chats(folder, 'pairs')} guards.frozen=false",
    "detection": detection,
    "region_caption": region_caption,
    "retrieval": lambda folder: (
        f"task=retrieval {shipped.photos(folder)} {shipped.towers(folder)} model.image_size=24"
    ),
    "finetune": finetune,
    **{
        name: lambda folder, name=name: f"task={name}"
        for name in ("circle", "dino", "gan", "muon", "sam")
    },
}


@pytest.mark.parametrize(
    ("task", "ranks", "options"),
    [
        *((task, 2, EXACT) for task in TASKS),
        ("digits", 1, "train.precision=fp16 train.workers=1 train.ema=0.5"),
        ("digits", 2, f"{FSDP} train.ema=0.5"),
        ("gan", 2, "train.precision=fp16"),
        ("dino", 2, f"{FSDP} {BF16}"),
        ("language_model", 1, f"{BF16} model.lora={{r:2}} task.generate=2 task.prompt=2"),
        ("language_model", 2, f"{FSDP} {BF16} train.activation_checkpointing=true"),
        ("chat", 2, "train.precision=fp16"),
        ("preference", 2, f"{FSDP} {BF16}"),
        ("detection", 1, BF16),
        ("retrieval", 2, BF16),
    ],
)
def test_from_training_to_export(tmp_path, task, ranks, options):
    keys = f"{TASKS[task](tmp_path)} {options} train.batch_size=4 eval.limit=2"
    keys += f" hydra.searchpath=[{ROOT}/examples]"
    run = tmp_path / "run"
    gpus.train(run, ranks, f"{keys} train.max_steps=2").ok(120)
    gpus.assert_ran(run, ranks)
    resumed = gpus.train(run, 3 - ranks, f"{keys} train.max_steps=3").ok()
    assert "Continuing from step 2" in resumed.stdout
    assert support.result(run)["devices"] == [f"cuda:{rank}" for rank in range(3 - ranks)]

    sharded = "eval.strategy=fsdp" if FSDP in options else ""
    gpus.evaluate(tmp_path / "e", ranks, f"checkpoint={run} eval.limit=2 {sharded}").ok()
    gpus.assert_ran(tmp_path / "e", ranks)
    env = gpus.environment(tmp_path / "export")
    support.Process("muster", "export", run, tmp_path / "out", env=env).ok()
    assert list((tmp_path / "out").rglob("*.safetensors"))


def test_grounded_captions_are_made(tmp_path):
    detector, segmenter = shipped.detector_and_segmenter(tmp_path)
    task = f"task=grounded_caption {shipped.photos(tmp_path).split()[-1]} model.threshold=-1"
    gpus.evaluate(
        tmp_path / "e", 2, f"{task} model.detector={detector} model.segmenter={segmenter}"
    ).ok()
    gpus.assert_ran(tmp_path / "e", 2)
