"""Finds photos by their captions, and captions by their photos. See docs/shipped-tasks.md."""

import logging
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from muster.data.coco import read_coco
from muster.data.files import Record
from muster.data.images import Photo, Photos, list_photos
from muster.data.results import one_each
from muster.engine import InputError, Metrics, Prediction, Step
from muster.metrics.retrieval import retrieval_metrics

from .vision import PhotoTask, load, load_weights, repeatable

log = logging.getLogger(__name__)

LOWEST_TEMPERATURE = 0.01  # as in CLIP


class TwoTowers(nn.Module):
    """A vision model and a text model, each projected into one space of unit vectors."""

    def __init__(
        self, vision: str, text: str, width: int, temperature: float, image_size: int | None
    ) -> None:
        super().__init__()
        if not temperature >= LOWEST_TEMPERATURE:
            raise InputError(f"Set model.temperature to {LOWEST_TEMPERATURE} or more.")
        self.image_size = image_size
        self.processor = load("AutoImageProcessor", vision, backend="pil")
        self.tokenizer = load("AutoTokenizer", text, padding_side="right")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.vision_tower = load_weights("AutoModel", vision)
        self.text_tower = load_weights("AutoModel", text)
        vision_width, text_width = self.tower_widths()
        self.vision_projection = nn.Linear(vision_width, width, bias=False)
        self.text_projection = nn.Linear(text_width, width, bias=False)
        self.logit_scale = nn.Parameter(torch.tensor(-math.log(temperature)))

    @torch.no_grad()
    def tower_widths(self) -> tuple[int, int]:
        """Tries each tower once, since their configs have no common name for the width."""
        try:
            image = self.pool_images(self.pixels([Image.new("RGB", (64, 64))]))
            text = self.pool_texts(self.tokens(["a photo"], 8))
        except (ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"A tower cannot embed its input: {error}\nmodel.vision must name an image encoder "
                "with a pooled output that takes model.image_size, and model.text a text encoder."
            ) from None
        return image.shape[1], text.shape[1]

    def pixels(self, images: list[Image.Image]) -> Tensor:
        options = {}
        if size := self.image_size:
            images = [image.resize((size, size)) for image in images]
            options = {"do_resize": False, "do_center_crop": False}
        return self.processor(images=images, return_tensors="pt", **options)["pixel_values"]

    def tokens(self, texts: list[str], most: int) -> dict[str, Tensor]:
        options = {"padding": True, "truncation": True, "return_attention_mask": True}
        encoded = self.tokenizer(texts, max_length=most, return_tensors="pt", **options)
        return {name: encoded[name] for name in ("input_ids", "attention_mask")}

    def pool_images(self, pixels: Tensor) -> Tensor:
        with repeatable(self):
            return self.vision_tower(pixel_values=pixels).pooler_output.flatten(1)

    def pool_texts(self, tokens: dict[str, Tensor]) -> Tensor:
        """The mean over each text's tokens, as sentence-transformers takes it."""
        mask = tokens["attention_mask"][..., None]
        states = self.text_tower(**tokens).last_hidden_state
        return (states * mask).sum(1) / mask.sum(1).clamp(min=1)

    def embed_images(self, pixels: Tensor) -> Tensor:
        return F.normalize(self.vision_projection(self.pool_images(pixels)).float())

    def embed_texts(self, tokens: dict[str, Tensor]) -> Tensor:
        return F.normalize(self.text_projection(self.pool_texts(tokens)).float())


def captions_of(photo: Photo) -> list[str]:
    return [annotation["caption"] for annotation in photo.annotations if annotation["caption"]]


class Captioned(Photos):
    """A dataset of `(photo, pixels, its captions)`."""

    def __getitem__(self, index: int) -> Any:
        photo, image = super().__getitem__(index)
        return photo, image, captions_of(photo)


class Pairs(Photos):
    """The same, with one caption drawn anew in each epoch. So no batch has a photo twice."""

    def __getitem__(self, index: int) -> Any:
        photo, image = super().__getitem__(index)
        return photo, image, [random.choice(captions_of(photo))]


@dataclass
class Retrieval(PhotoTask):
    annotations: str | None = None
    images: str | None = None
    train_annotations: str | None = None
    train_images: str | None = None
    max_tokens: int = 40
    subset: bool = False

    keep_arrays = True

    @cached_property
    def photos(self) -> list[Photo]:
        if self.annotations is None:
            return list_photos(self.images)
        return read_coco(self.annotations, "caption").photos

    def train_data(self) -> Photos:
        file = self.training_annotations()
        photos = [photo for photo in read_coco(file, "caption").photos if captions_of(photo)]
        if len(photos) < 2:
            raise InputError(
                f"{file} has captions for {len(photos)} "
                "photo(s), so there is nothing to tell apart. Give a COCO captions file."
            )
        return Pairs(photos, self.train_images or self.images)

    def eval_data(self) -> Photos:
        return Captioned(self.photos, self.images)

    def check(self, data: Any) -> None:
        data.check()

    def build_model(self, make: Callable[..., Any]) -> nn.Module:
        model = make()
        self.pixels = model.pixels
        self.tokens = model.tokens
        return model

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """Weight decay would pull the temperature towards 1. Gains and biases are spared too."""
        return [
            {"params": [p for p in model.parameters() if p.ndim > 1]},
            {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]

    def collate(self, samples: list[Any]) -> Any:
        photos, images, captions = map(list, zip(*samples, strict=True))
        texts = [text for own in captions for text in own]
        tokens = self.tokens(texts, self.max_tokens) if texts else None
        return [photo.id for photo in photos], self.pixels(images), tokens, list(map(len, captions))

    def gather_features(self, model: Any, batch: Any) -> dict[str, Tensor]:
        _, pixels, tokens, _ = batch
        return {"images": model.embed_images(pixels), "texts": model.embed_texts(tokens)}

    def loss(self, model: Any, batch: Any, features: dict[str, Tensor], rows: Tensor) -> Any:
        """Each photo must pick its caption out of the global batch, and each caption its photo."""
        images = features["images"]
        texts = features["texts"]
        scale = model.logit_scale.exp()
        to_texts = F.cross_entropy(scale * images[rows] @ texts.T, rows, reduction="sum")
        to_images = F.cross_entropy(scale * texts[rows] @ images.T, rows, reduction="sum")
        return (to_texts + to_images) / 2, len(rows)

    def after_step(self, model: Any, step: Step) -> None:
        model.logit_scale.clamp_(max=-math.log(LOWEST_TEMPERATURE))
        step.log("temperature", torch.exp(-model.logit_scale))

    def predict(self, model: Any, batch: Any) -> list[Prediction]:
        ids, pixels, tokens, counts = batch
        images = model.embed_images(pixels)
        texts = model.embed_texts(tokens) if tokens else images[:0]
        return [
            {"id": id, "image": image, "captions": captions}
            for id, image, captions in zip(ids, images, texts.split(counts), strict=True)
        ]

    def read_predictions(self, path: Path, data: Photos) -> list[Prediction]:
        """Demands every photo and caption, since a missing one makes the others easier to find."""
        records = super().read_predictions(path, data)

        def embeddings(record: Record, photo: Photo) -> Record:
            width = len(records[0]["image"])
            count = len(captions_of(photo))
            rows = [np.asarray(row, np.float32) for row in (record["image"], *record["captions"])]
            if [row.shape for row in rows] != [(width,)] * (1 + count):
                raise ValueError(f"it needs an image and {count} captions, of {width} numbers each")
            return {"image": rows[0], "captions": np.stack(rows)[1:]}

        return one_each(path, records, data.photos, self.subset, embeddings)

    def score(self, predictions: list[Prediction], data: Photos) -> Metrics:
        counts = [len(prediction["captions"]) for prediction in predictions]
        if not any(counts):
            log.info("Nothing is scored without captions in data.annotations.")
            return {}
        images = np.stack([prediction["image"] for prediction in predictions])
        texts = np.concatenate([prediction["captions"] for prediction in predictions])
        return retrieval_metrics(images, texts, np.repeat(np.arange(len(images)), counts))
