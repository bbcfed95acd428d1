"""task=retrieval on tiny random towers, and its scorer against a sort."""

import json
import math
import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from coco.made import metrics, write
from engine.toys import column, tensors
from hypothesis import given
from hypothesis import strategies as st
from inprocess import batches_of
from PIL import Image

from muster.engine import InputError, Step
from muster.engine.parts.seeds import seed_all
from muster.metrics import retrieval
from muster.metrics.retrieval import retrieval_metrics
from muster.tasks.retrieval import Retrieval, TwoTowers
from support import evaluate, local, train, weights

COLOURS = [
    *("red", "green", "blue", "yellow", "cyan", "magenta", "black"),
    *("white", "orange", "purple", "gray", "pink", "brown"),
]
PHRASES = ["{}", "a {} wall", "a plain wall that is {}"]
STEPS = 4


def sorted_recalls(cosines, owners):
    """From a full sort of each query's answers, with the wrong ones first among equals."""
    right = np.array(owners)[None] == np.arange(len(cosines))[:, None]
    found = {}
    for name, scores, truth in (
        ("image_to_text", cosines, right),
        ("text_to_image", cosines.T, right.T),
    ):
        queries = [pair for pair in zip(scores, truth, strict=True) if pair[1].any()]
        answers = [[hit for _, hit in sorted(zip(-s, t, strict=True))] for s, t in queries]
        found |= {f"{name}_R{k}": np.mean([any(a[:k]) for a in answers]) for k in (1, 5, 10)}
    return found | {"mean_recall": np.mean(list(found.values()))}


@given(st.integers(0, 999), st.integers(1, 25), st.integers(1, 60), st.sampled_from([1, 90, 9999]))
def test_recall_equals_that_of_a_sort(seed, images, texts, chunk):
    """Vectors of signs have exact cosines, and many ties."""
    random = np.random.default_rng(seed)
    owners = random.integers(images, size=texts)
    images = random.choice([-1, 1], (images, 7))
    texts = images[owners] * random.choice([-1, 1, 1, 1], (texts, 7))
    lengths = random.uniform(0.1, 9, (len(texts), 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retrieval, "CHUNK", chunk)
        found = retrieval_metrics(images, lengths * texts, owners)
    assert found == pytest.approx(sorted_recalls(images @ texts.T, owners))


@pytest.mark.parametrize(("factor", "recall"), [(1, 0), (0, 0), (math.nan, None)])
def test_a_collapsed_model_finds_nothing(factor, recall):
    point = factor * np.random.default_rng(0).normal(size=37).astype("f4")
    found = retrieval_metrics([point] * 33, [point] * 99, np.arange(99) // 3)
    assert list(found.values()) == [recall] * 7


def test_the_whole_matrix_of_coco_is_never_held():
    images = np.random.default_rng(0).normal(size=(5000, 8))
    owners = np.arange(25_000) // 5
    tracemalloc.start()
    found = retrieval_metrics(images, images[owners], owners)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found["mean_recall"] == 1
    assert peak < 100e6  # The matrix has 1,000 MB.


@pytest.fixture(scope="module")
def walls(tmp_path_factory):
    """Photos of one colour with one to three captions, one with none, and two tiny towers."""
    import tokenizers
    import transformers as hf

    root = tmp_path_factory.mktemp("walls")
    file = {"images": [], "annotations": []}
    for id, colour in enumerate([*COLOURS, "teal"], 1):
        Image.new("RGB", (20 + id, 16), colour).save(root / f"{id}.png")
        file["images"].append({"id": id, "file_name": f"{id}.png"})
        for phrase in PHRASES[id % 3 :] if colour in COLOURS else []:
            file["annotations"].append({"image_id": id, "caption": phrase.format(colour)})

    torch.manual_seed(0)
    shape = {"num_hidden_layers": 2, "num_attention_heads": 2}
    vision = hf.Dinov2Config(hidden_size=24, image_size=16, patch_size=8, **shape)
    hf.Dinov2Model(vision).save_pretrained(root / "vision")
    processor = hf.BitImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor.save_pretrained(root / "vision")
    words = ["<pad>", "?", "a", "plain", "wall", *COLOURS]
    vocabulary = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for name, dropout in ("text", 0.0), ("noisy", 0.1):
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")
        tokenizer.save_pretrained(root / name)
        text = hf.BertConfig(vocab_size=len(words), hidden_size=16, intermediate_size=16, **shape)
        text.hidden_dropout_prob = text.attention_probs_dropout_prob = dropout
        text.tokenizer_class = "PreTrainedTokenizerFast"
        hf.BertModel(text).save_pretrained(root / name)
    paths = {name: str(root / name) for name in ("vision", "text", "noisy")}
    return SimpleNamespace(
        annotations=str(write(root / "captions.json", file)), images=str(root), file=file, **paths
    )


def towers(walls, **changes):
    options = {"vision": walls.vision, "text": walls.text, "width": 16, "temperature": 0.07}
    return partial(TwoTowers, **options | {"image_size": None} | changes)


def command(walls):
    return (
        "task=retrieval",
        f"data.annotations={walls.annotations}",
        f"data.train_annotations={walls.annotations}",
        f"data.images={walls.images}",
        f"model.vision={walls.vision}",
        f"model.text={walls.text}",
        "model.width=16",
    )


# An epoch's last batch has three photos.
SHORT = f"train.max_steps={STEPS}", "train.batch_size=10", "train.log_every=1"
PLAIN = *SHORT, "optim=sgd", "schedule=constant", "optim.lr=0.05", "train.groups=[]"


@torch.no_grad()
def predicted(task, model, batch_size):
    data = task.eval_data()
    samples = [data[index] for index in range(len(data))]
    batches = [samples[start : start + batch_size] for start in range(0, len(data), batch_size)]
    return [one for batch in batches for one in task.predict(model.eval(), task.collate(batch))]


def test_embeddings_do_not_depend_on_padding_and_a_photo_needs_no_caption(walls):
    task = Retrieval(walls.annotations, walls.images, train_annotations=walls.annotations)
    model = task.build_model(towers(walls, image_size=24))
    alone = predicted(task, model, 1)
    torch.testing.assert_close(alone, predicted(task, model, 14))
    assert [len(one["captions"]) for one in alone] == [2, 1, 3] * 4 + [2, 0]
    assert len(task.train_data()) == 13

    folder = Retrieval(images=walls.images)
    model = folder.build_model(towers(walls))
    assert folder.score(predicted(folder, model, 5), folder.eval_data()) == {}


def test_a_file_of_embeddings_must_cover_every_photo_and_caption(walls, tmp_path):
    task = Retrieval(walls.annotations, walls.images, train_annotations=walls.annotations)
    data = task.eval_data()
    records = [
        {"id": photo.id, "image": row, "captions": [row] * len(photo.annotations)}
        for photo, row in zip(data.photos, np.eye(14).tolist(), strict=True)
    ]

    def scored(records):
        path = tmp_path / "found.jsonl"
        path.write_text("\n".join(map(json.dumps, records)))
        return task.score(task.read_predictions(path, data), data)

    assert scored(records[::-1])["mean_recall"] == 1
    with pytest.raises(InputError, match=r"no prediction for these ids \(1\): 14"):
        scored(records[:-1])
    for fault in {"captions": records[2]["captions"][:2]}, {"image": [1, 0]}:
        with pytest.raises(InputError, match="entry 3: it needs an image and 3 captions, of 14"):
            scored([*records[:2], records[2] | fault, *records[3:]])


def test_what_cannot_work_is_refused(walls, tmp_path):
    bare = write(tmp_path / "bare.json", walls.file | {"annotations": []})
    with pytest.raises(InputError, match="captions for 0 photo"):
        Retrieval(walls.annotations, walls.images, str(bare)).train_data()
    with pytest.raises(InputError, match=r"model\.image_size"):
        towers(walls, image_size=4)()
    with pytest.raises(InputError, match=r"model\.temperature"):
        towers(walls, temperature=0)()


def test_a_convolutional_tower_works_and_a_whole_clip_is_refused(walls, tmp_path):
    import transformers as hf

    hf.AutoImageProcessor.from_pretrained(walls.vision, backend="pil").save_pretrained(tmp_path)
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 12], depths=[1, 1])
    hf.ResNetModel(config).save_pretrained(tmp_path)
    assert towers(walls, vision=str(tmp_path))().vision_projection.in_features == 12

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision = shape | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    hf.CLIPModel(hf.CLIPConfig(vision_config=vision, text_config=shape)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"model\.vision must name an image encoder"):
        towers(walls, vision=str(tmp_path))()


def test_the_temperature_has_a_floor():
    model = SimpleNamespace(logit_scale=torch.tensor(9.0))
    step = Step(1, 1, [], print)
    Retrieval().after_step(model, step)
    assert step.numbers == {"temperature": pytest.approx(0.01)}


@pytest.fixture(scope="module")
def plain_loop(walls):
    """CLIP's loss as its paper writes it, on whole batches. Gives the losses and the weights."""
    task = Retrieval(walls.annotations, walls.images, train_annotations=walls.annotations)
    seed_all(0, "model")
    model = task.build_model(towers(walls)).train()
    sampler = batches_of(task, task.train_data(), batch_size=10, max_steps=STEPS)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    for done in range(STEPS):
        _, pixels, tokens, _ = sampler.fetch(done).micro_batches[0].data
        logits = model.embed_images(pixels) @ model.embed_texts(tokens).T * model.logit_scale.exp()
        labels = torch.arange(len(logits))
        loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, dict(model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_and_micro_batches_equal_a_plain_loop(walls, plain_loop, tmp_path, strategy):
    split = *local(2), "train.micro_batch_size=2", f"train.strategy={strategy}"
    train(tmp_path, *command(walls), *PLAIN, *split).ok()
    losses, state = plain_loop
    assert column(tmp_path) == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(tensors(tmp_path), state, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_exact_mode_gives_the_same_bits_with_dropout(walls, tmp_path):
    options = *command(walls), *SHORT, f"model.text={walls.noisy}", "train.exact=true"
    for ranks in (1, 2):
        train(tmp_path / str(ranks), *options, *local(ranks)).ok()
    assert weights(tmp_path / "1") == weights(tmp_path / "2")
    assert metrics(tmp_path / "1") == metrics(tmp_path / "2")


@pytest.mark.slow
def test_it_learns_and_its_embeddings_score_the_same_again(walls, tmp_path):
    run = tmp_path / "run"
    train(run, *command(walls), "train.epochs=80", "train.groups=[]", "optim.lr=5e-3").ok()
    assert metrics(run)["image_to_text_R1"] > 0.9
    assert metrics(run)["text_to_image_R1"] > 0.9
    evaluate(tmp_path / "scored", f"checkpoint={run}").ok()
    evaluate(tmp_path / "again", *command(walls), f"predictions={tmp_path / 'scored'}").ok()
    assert metrics(tmp_path / "again") == metrics(tmp_path / "scored") == metrics(run)
