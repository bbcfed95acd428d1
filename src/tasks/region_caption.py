"""Captions the crop of each region. See docs/shipped-tasks.md."""

import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn

from muster.data.drawing import Panel, save_samples
from muster.data.images import Photos, list_photos
from muster.data.regions import Region, read_regions
from muster.data.results import read_region_captions
from muster.data.shapes import Size
from muster.engine import InputError, Metrics, Prediction
from muster.metrics.captions import caption_metrics

from .vision import PhotoTask, load, load_weights, quiet, require

log = logging.getLogger(__name__)


def load_captioner(name: str | None, encoder: str, decoder: str) -> nn.Module:
    """The image-to-text model `name`, or else a new one. It carries `processor` and `tokenizer`."""
    if name is None:
        return join(encoder, decoder)
    model = load_weights("AutoModelForImageTextToText", name)
    joined = model.config.model_type == "vision-encoder-decoder"
    model.processor = load("AutoImageProcessor" if joined else "AutoProcessor", name)
    model.tokenizer = load("AutoTokenizer", name)
    model.pretrained = True
    return model


def join(encoder: str, decoder: str) -> nn.Module:
    """The language model gains cross-attention to the vision model, which has yet to be trained."""
    config = load("AutoConfig", decoder)
    config.is_decoder = config.add_cross_attention = True
    model = require("transformers").VisionEncoderDecoderModel(
        encoder=load_weights("AutoModel", encoder),
        decoder=load("AutoModelForCausalLM", decoder, config=config),
    )
    model.tokenizer = load("AutoTokenizer", decoder)
    model.processor = load("AutoImageProcessor", encoder, backend="pil")
    if model.processor.do_center_crop:  # that would cut the ends off a long region
        model.processor.size = model.processor.crop_size
        model.processor.do_center_crop = False
    start = model.tokenizer.bos_token_id
    end = model.tokenizer.eos_token_id
    model.generation_config.update(
        decoder_start_token_id=end if start is None else start, eos_token_id=end, pad_token_id=end
    )
    return model.float()


def require_inside(region: Region, size: Size | None) -> None:
    if region.box and size:
        x1, y1, x2, y2 = region.box
        if x1 >= size[0] or y1 >= size[1] or x2 < 0 or y2 < 0:
            raise InputError(
                f"The box of region {region.id} lies outside {region.file_name}, which is "
                f"{size[0]}x{size[1]}. A bbox is x, y, width and height, in pixels."
            )


def crop(region: Region, image: Image) -> Image:
    """The pixels that the box touches."""
    require_inside(region, image.size)
    x1, y1, x2, y2 = region.box or (0, 0, *image.size)
    left = max(0, math.floor(x1))
    top = max(0, math.floor(y1))
    right = min(image.width, math.ceil(x2))
    bottom = min(image.height, math.ceil(y2))
    part = image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    # Image processors take a height of 1 or 3 for the channels.
    return part if part.height > 3 else part.resize((part.width * 4, part.height * 4))


@dataclass
class RegionCaption(PhotoTask):
    annotations: str | None = None
    images: str | None = None
    train_annotations: str | None = None
    train_images: str | None = None
    prompt: str | None = None
    max_tokens: int = 40
    beams: int = 1
    meteor: bool = True
    subset: bool = False
    pictures: int = 6

    training = False  # set by train_data, which the engine calls before it builds the model

    @cached_property
    def regions(self) -> list[Region]:
        if self.annotations is None:
            return [Region(photo.id, photo.file_name) for photo in list_photos(self.images)]
        return read_regions(self.annotations)

    def train_data(self) -> Photos:
        """One sample for each caption."""
        file = self.training_annotations()
        regions = read_regions(file)
        pairs = [
            replace(r, annotations=[a]) for r in regions for a in r.annotations if a["caption"]
        ]
        if not pairs:
            raise InputError(f"{file} has no captions.")
        self.training = True
        return Photos(pairs, self.train_images or self.images)

    def eval_data(self) -> Photos:
        if any(region.references for region in self.regions):
            require("pycocoevalcap")  # now, rather than after the last prediction
        return Photos(self.regions, self.images)

    def check(self, data: Any) -> None:
        data.check()
        for region in data.photos:
            require_inside(region, region.size)

    def build_model(self, make: Callable[..., Any]) -> nn.Module:
        model = make()
        self.processor = model.processor
        self.tokenizer = model.tokenizer
        self.joined = model.config.model_type == "vision-encoder-decoder"
        if self.training and not self.joined:
            raise InputError("Only a VisionEncoderDecoderModel is trained. Set model.name=null.")
        self.start_token = model.generation_config.decoder_start_token_id
        self.pretrained = getattr(model, "pretrained", False)
        return model

    def collate(self, samples: list[tuple[Region, Image]]) -> Any:
        crops = [crop(*sample) for sample in samples]
        inputs = self.processor(**self.question(crops), return_tensors="pt")
        return [region for region, _ in samples], dict(inputs)

    def question(self, crops: list[Image]) -> dict[str, Any]:
        """The processor's arguments. A chat model must be asked; others may be prompted."""
        if getattr(self.processor, "chat_template", None):
            ask = {"type": "text", "text": self.prompt or "Describe this image in one sentence."}
            chat = [{"role": "user", "content": [{"type": "image"}, ask]}]
            text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
            return {
                "images": [[image] for image in crops],
                "text": [text] * len(crops),
                "add_special_tokens": not text.startswith(str(self.tokenizer.bos_token)),
                "padding": True,
                "padding_side": "left",
            }
        if self.prompt and not self.joined:
            return {"images": crops, "text": [self.prompt] * len(crops)}
        return {"images": crops}

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        regions, inputs = batch
        texts = [region.references[0] for region in regions]
        rows = [
            torch.tensor([self.start_token, *ids[: self.max_tokens], self.tokenizer.eos_token_id])
            for ids in self.tokenizer(texts, add_special_tokens=False).input_ids
        ]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        tokens = tokens.to(inputs["pixel_values"].device, non_blocking=True)
        # Padding comes last, where a causal decoder never looks, so it needs no mask.
        given = tokens[:, :-1].clamp(min=0)
        wanted = tokens[:, 1:].flatten()
        logits = model(**inputs, decoder_input_ids=given, use_cache=False).logits.flatten(0, 1)
        return F.cross_entropy(logits.float(), wanted, reduction="sum"), (wanted >= 0).sum()

    def predict(self, model: Any, batch: Any) -> list[Prediction]:
        regions, inputs = batch
        with quiet():
            tokens = model.generate(
                **inputs, max_new_tokens=self.max_tokens, num_beams=self.beams, do_sample=False
            )
        prompt = inputs.get("input_ids")
        if prompt is not None and tokens[:, : prompt.shape[1]].equal(prompt):
            tokens = tokens[:, prompt.shape[1] :]
        texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return [
            {"id": region.id, "caption": " ".join(text.split())}
            for region, text in zip(regions, texts, strict=True)
        ]

    def read_predictions(self, path: Path, data: Photos) -> list[Prediction]:
        return read_region_captions(path, self.regions, self.subset)

    def export(self, predictions: list[Prediction], data: Photos, folder: Path) -> None:
        results = [{"image_id": p["id"], "caption": p["caption"]} for p in predictions]
        (folder / "coco_results.json").write_text(json.dumps(results))
        save_samples(folder, data, predictions[: self.pictures], self.panels)

    def panels(self, region: Region, prediction: Prediction) -> list[Panel]:
        lines = [f"Predicted: {prediction['caption']}"]
        lines += [f"Reference: {reference}" for reference in region.references]
        box = region.annotations and region.annotations[0]["bbox"]
        return [("\n".join(lines), [{"label": f"region {region.id}", "bbox": box}] if box else [])]

    def score(self, predictions: list[Prediction], data: Photos) -> Metrics:
        references = {region.id: region.references for region in self.regions}
        if not any(references.values()):
            log.info("Nothing is scored without captions in data.annotations.")
            return {}
        captions = [p["caption"] for p in predictions]
        return caption_metrics(captions, [references[p["id"]] for p in predictions], self.meteor)
