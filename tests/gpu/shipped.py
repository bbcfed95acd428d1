"""Checks of each shipped task but the digits, with tiny models of random weights."""

import json
import math
from pathlib import Path

from gpu.cards import CPU, QUIET, TO_TRAIN, assert_close, check, losses, ok, quiet_waits

from support import ROOT, lines, result, weights

HF = (*TO_TRAIN, "transformers")
COCO = (*HF, "PIL", "pycocotools")
TEXT = "".join(f"Ship {n} left at {n % 12} with {n * 7 % 31} crates.\n" for n in range(30))


def train_quietly(on, folder, ranks, options):
    """Trains with no logged step but the last. A model's own waits are not the engine's."""
    ok(on.train(folder / "run", ranks, f"{options} {QUIET}", WAITS=folder / "waits"))
    on.assert_ran(folder / "run")
    engine = str(ROOT / "src" / "engine")
    waits = {place for place in quiet_waits(folder / "waits") if place.startswith(engine)}
    assert not waits, sorted(waits)
    assert math.isfinite(losses(folder / "run")["train/loss"][-1])


def language_model(folder):
    """Writes a text, and a Llama whose tokens are bytes. Returns the overrides that name them."""
    import torch
    import transformers as hf
    from tokenizers.pre_tokenizers import ByteLevel

    letters = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = hf.GPT2Tokenizer({letter: n for n, letter in enumerate(letters)}, [])
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(letters), num_hidden_layers=2, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder / "model")
    (folder / "text.txt").write_text(TEXT)
    return f"model.name={folder}/model data.text={folder}/text.txt task.context=16"


@check(
    (1, "train.precision=bf16 eval.precision=bf16", 0.02),
    (2, "train.strategy=fsdp train.activation_checkpointing=true", 1e-4),
    needs=HF,
)
@check(
    (1, "train.compile=true train.precision=bf16", 0.02),
    (2, "train.compile=true", 1e-3),
    (2, "train.strategy=fsdp train.precision=bf16", 0.02),
    needs=HF,
    simulated=None,  # It has no compiler, and the others cover the rest.
)
def a_language_model_learns_what_it_does_on_the_cpu(on, folder, ranks, options, tolerance):
    task = f"task=language_model {language_model(folder)} optim=sgd optim.lr=0.3"
    judge = CPU.train(folder / "cpu", 1, f"{task} {QUIET}")
    train_quietly(on, folder, ranks, f"{task} {options}")
    ok(judge)
    assert_close(folder / "run", folder / "cpu", tolerance)


@check(needs=(*HF, "peft"))
def lora_with_dropout_keeps_its_bits_on_more_ranks(on, folder):
    task = f"experiment=lora {language_model(folder)} model.lora.fan_in_fan_out=false"
    task += " train.exact=true train.exact_lanes=2 train.max_steps=3"
    ok(on.train(folder / "1", 1, task) + on.train(folder / "2", 2, task))
    on.assert_ran(folder / "2")
    assert weights(folder / "1") == weights(folder / "2")


def photos(folder):
    """Paints five photos of blocks. Returns the overrides that name them."""
    from coco import made

    truth = made.instances()
    annotations = made.write(folder / "truth.json", truth)
    files = f"data.annotations={annotations} data.train_annotations={annotations}"
    return f"{files} data.images={made.paint(truth, folder / 'images')}"


def detector_and_segmenter(folder):
    from coco import made

    return made.tiny_detector(folder / "detector", ["blue", "red"]), made.tiny_sam(folder / "sam")


@check(needs=(*COCO, "scipy"))
def a_detector_is_fine_tuned_and_segments(on, folder):
    detector, segmenter = detector_and_segmenter(folder)
    task = f"task=detection {photos(folder)} model.name={detector} task.iou_type=segm"
    task += f" task.segmenter={segmenter} train.batch_size=1 train.precision=bf16 eval.limit=2"
    train_quietly(on, folder, 1, task)
    found = json.loads((folder / "run" / "coco_results.json").read_text())
    assert "segmentation" in found[0], found[0]


@check(("fp32",), ("bf16",), needs=(*COCO, "scipy"), simulated=None)  # too slow there
def exact_mode_fine_tunes_a_detector_alike_on_1_and_2_ranks(on, folder, precision):
    detector, _ = detector_and_segmenter(folder)
    task = f"task=detection {photos(folder)} model.name={detector} train.exact=true"
    task += f" train.max_steps=2 train.batch_size=2 train.precision={precision}"
    ok(on.train(folder / "1", 1, task) + on.train(folder / "2", 2, task))
    assert weights(folder / "1") == weights(folder / "2")


@check(needs=(*COCO, "pycocoevalcap"))
def a_captioner_is_trained_and_writes_captions(on, folder):
    from coco import made

    encoder, decoder = made.tiny_captioner(folder)
    task = f"task=region_caption {photos(folder)} task.meteor=false task.max_tokens=6"
    train_quietly(on, folder, 1, f"{task} model.encoder={encoder} model.decoder={decoder}")
    found = json.loads((folder / "run" / "coco_results.json").read_text())
    assert [one["image_id"] for one in found] == list(range(101, 111)), found


@check(needs=COCO)
def grounded_captions_are_the_cpus(on, folder):
    detector, segmenter = detector_and_segmenter(folder)
    images = photos(folder).split()[-1]
    task = f"task=grounded_caption {images} model.detector={detector} model.segmenter={segmenter}"
    task += " model.threshold=0 eval.limit=2"
    ok(on.evaluate(folder / "run", 1, task) + CPU.evaluate(folder / "cpu", 1, task))
    on.assert_ran(folder / "run")
    found, expected = (lines(Path(folder, name, "predictions.jsonl")) for name in ("run", "cpu"))
    assert found[0]["pred_masks"], found[0]
    assert [sorted(one["phrases"]) for one in found] == [sorted(one["phrases"]) for one in expected]


def towers(folder):
    """Writes a vision and a text model. Returns the overrides that name them."""
    import tokenizers
    import torch
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = hf.Dinov2Config(image_size=16, patch_size=8, **sizes)
    hf.Dinov2Model(vision).save_pretrained(folder / "vision")
    processor = hf.BitImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor.save_pretrained(folder / "vision")

    words = ["<pad>", "?", "a", "plain", "block", "red", "green", "blue"]
    vocabulary = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")
    tokenizer.save_pretrained(folder / "text")
    text = hf.BertConfig(vocab_size=len(words), intermediate_size=16, **sizes)
    text.hidden_dropout_prob = text.attention_probs_dropout_prob = 0.0
    text.tokenizer_class = "PreTrainedTokenizerFast"
    hf.BertModel(text).save_pretrained(folder / "text")
    return f"model.vision={folder}/vision model.text={folder}/text model.width=16"


@check(needs=COCO)
def two_towers_learn_what_they_do_on_the_cpu(on, folder):
    task = f"task=retrieval {photos(folder)} {towers(folder)} train.batch_size=5"
    task += " optim=sgd optim.lr=0.01"
    judge = CPU.train(folder / "cpu", 1, f"{task} {QUIET}")
    train_quietly(on, folder, 2, task)
    ok(judge)
    found, expected = (losses(folder / name)["train/loss"][-1] for name in ("run", "cpu"))
    assert math.isclose(found, expected, rel_tol=0.01), (found, expected)
    assert result(folder / "run")["metrics"].keys() == result(folder / "cpu")["metrics"].keys()
