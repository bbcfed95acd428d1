"""Object detection on COCO files, with any Hugging Face detector. See docs/shipped-tasks.md."""

import json
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import ImageOps
from PIL.Image import Image
from torch import Tensor, nn

from muster.data.coco import Coco, read_coco
from muster.data.drawing import Panel, save_samples
from muster.data.files import Id, numeric_id, some
from muster.data.images import Photo, Photos, list_photos
from muster.data.results import read_detections
from muster.data.shapes import corners
from muster.engine import InputError, Metrics, Prediction
from muster.metrics.detection import coco_metrics

from .vision import CLASS_HEAD, PhotoTask, Segmenter, detect, plain_name, repeatable, require

log = logging.getLogger(__name__)

LOSS_TERMS = ("loss_ce", "loss_vfl", "loss_bbox", "loss_giou")  # those of the last layer


@dataclass
class Targets(Photos):
    """Training samples: pixels, and each box as a label and a relative centre and size."""

    labels: dict[Id, int]
    flip: bool

    def __getitem__(self, index: int) -> Any:
        photo, image = super().__getitem__(index)
        objects = [a for a in photo.annotations if not a["iscrowd"]]
        labels = torch.tensor([self.labels[a["category_id"]] for a in objects], dtype=torch.long)
        points = torch.tensor([corners(a["bbox"]) for a in objects]).view(-1, 2, 2)
        low, high = (points / torch.tensor(image.size)).clamp(0, 1).unbind(1)
        boxes = torch.cat([(low + high) / 2, high - low], 1)
        visible = (high > low).all(1)
        if self.flip and random.random() < 0.5:
            image = ImageOps.mirror(image)
            boxes[:, 0] = 1 - boxes[:, 0]
        return {"class_labels": labels[visible], "boxes": boxes[visible]}, image


@dataclass
class Detection(PhotoTask):
    annotations: str | None = None
    images: str | None = None
    train_annotations: str | None = None
    train_images: str | None = None
    iou_type: str = "bbox"
    segmenter: str = "facebook/sam-vit-base"
    threshold: float = 0.0
    flip: bool = True
    backbone_lr: float = 1e-5
    head_lr: float = 2e-3
    subset: bool = False
    pictures: int = 6

    pretrained = True

    def __post_init__(self) -> None:
        if self.iou_type not in ("bbox", "segm"):
            raise InputError(f"task.iou_type is bbox or segm, not {self.iou_type}.")
        self.trained_on: dict[Id, str] = {}  # the categories, in the order of the model's labels

    @cached_property
    def truth(self) -> Coco:
        if self.annotations is None:
            return Coco(list_photos(self.images), {})
        return read_coco(self.annotations, self.iou_type)

    def train_data(self) -> Targets:
        file = self.training_annotations()
        require("scipy")  # the loss matches boxes with it
        coco = read_coco(file, "bbox")
        if not any(photo.annotations for photo in coco.photos):
            raise InputError(f"{file} has no boxes.")
        self.trained_on = self.trained_on or coco.categories
        labels = {name: n for n, name in enumerate(self.trained_on.values())}
        if new := [name for name in coco.categories.values() if name not in labels]:
            raise InputError(f"The run began without these categories: {some(new)}.")
        by_id = {id: labels[name] for id, name in coco.categories.items()}
        return Targets(coco.photos, self.train_images or self.images, by_id, self.flip)

    def eval_data(self) -> Photos:
        return Photos(self.truth.photos, self.images)

    def check(self, data: Photos) -> None:
        data.check()

    def state_dict(self) -> dict[str, Any]:
        return {"categories": [[id, name] for id, name in self.trained_on.items()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.trained_on = dict(state.get("categories", []))

    def build_model(self, make: Callable[..., Any]) -> nn.Module:
        model = make(labels=list(self.trained_on.values())) if self.trained_on else make()
        self.processor = model.processor
        self.category_of = self.match_categories(model.config.id2label)
        self.sam = Segmenter(self.segmenter).eval() if self.iou_type == "segm" else None
        return model

    def match_categories(self, labels: dict[int, str]) -> dict[int, Id]:
        """Each label's category id. Names decide, since every export numbers them anew."""
        # A fine-tuned model's own ids are those of its training file; any other's, its labels.
        own = dict(enumerate(self.trained_on)) or {label: label for label in labels}
        categories = self.truth.categories
        if not categories:  # no ground truth: the model's categories serve
            self.truth.categories = {own[label]: name for label, name in labels.items()}
            return own
        exact = {name: id for id, name in categories.items()}
        ids = {plain_name(name): id for name, id in exact.items()} | exact
        found = {n: ids.get(name, ids.get(plain_name(name))) for n, name in labels.items()}
        matched = {label: id for label, id in found.items() if id is not None}
        if not matched:
            raise InputError(
                f"The model knows none of the categories in {self.annotations} ({some(exact)}). "
                f"It knows: {some(labels.values())}. Rename them, or fine-tune it with train.py."
            )
        if unknown := [name for name, id in exact.items() if id not in matched.values()]:
            log.info("The model has no label for these, so it will miss them: %s", some(unknown))
        if moved := [f"{labels[n]} {own[n]} -> {id}" for n, id in matched.items() if own[n] != id]:
            log.info("Category ids differ from the model's; matched by name: %s", some(moved))
        return matched

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """The class head is new, so it must learn much faster than what was pretrained."""
        rest: list[Tensor] = []
        backbone: list[Tensor] = []
        head: list[Tensor] = []
        for key, parameter in model.named_parameters():
            group = backbone if "backbone" in key else head if CLASS_HEAD.search(key) else rest
            group.append(parameter)
        return [
            {"params": rest},
            {"params": backbone, "lr": self.backbone_lr},
            {"params": head, "lr": self.head_lr},
        ]

    def collate(self, samples: list[Any]) -> Any:
        if isinstance(samples[0][0], Photo):
            return samples
        targets, images = map(list, zip(*samples, strict=True))
        inputs = self.processor(images=images, return_tensors="pt")
        if "pixel_mask" not in inputs and self.processor.do_pad and len(images) > 1:
            # A model that is not told of padding would misplace its relative boxes.
            stretched = [image.resize(images[0].size) for image in images]
            inputs = self.processor(images=stretched, return_tensors="pt")
        return {**inputs, "labels": targets}

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, int, dict[str, Tensor]]:
        with repeatable(model):
            output = model(**batch)
        count = len(batch["labels"])
        terms = {k: v * count for k, v in output.loss_dict.items() if k in LOSS_TERMS}
        return output.loss * count, count, terms

    def predict(self, model: Any, batch: list[tuple[Photo, Image]]) -> list[Prediction]:
        predictions = []
        found = detect(model, [image for _, image in batch], self.threshold)
        for (photo, image), records in zip(batch, found, strict=True):
            known = [record for record in records if record["label"] in self.category_of]
            detections = [{"category_id": self.category_of[r.pop("label")], **r} for r in known]
            if self.sam is not None:
                # The boxes go: beside one, COCO's scorer would take its area for the mask's.
                masks = self.sam.to(model.device)(image, [d.pop("bbox") for d in detections])
                for detection, mask in zip(detections, masks, strict=True):
                    detection["segmentation"] = mask
            predictions.append({"id": photo.id, "detections": detections})
        return predictions

    def read_predictions(self, path: Path, data: Photos) -> list[Prediction]:
        return read_detections(path, data.photos, self.truth.categories, self.iou_type, self.subset)

    def export(self, predictions: list[Prediction], data: Photos, folder: Path) -> None:
        results = [{"image_id": p["id"], **d} for p in predictions for d in p["detections"]]
        (folder / "coco_results.json").write_text(json.dumps(results))
        save_samples(folder, data, predictions[: self.pictures], self.panels)

    def panels(self, photo: Photo, prediction: Prediction) -> list[Panel]:
        names = self.truth.categories
        truth = [
            a | {"label": names[a["category_id"]] + " (crowd)" * a["iscrowd"]}
            for a in photo.annotations
        ]
        ranked = sorted(prediction["detections"], key=lambda d: -d["score"])
        best = [d for d in ranked[:30] if d["score"] >= 0.5] or ranked[:3]
        found = [
            d | {"label": f"{names.get(d['category_id'], d['category_id'])} {d['score']:.2f}"}
            for d in best
        ]
        panels = [(f"Predicted: the best {len(best)} of {len(ranked)}", found[::-1])]
        if self.annotations:
            panels.insert(0, (f"Ground truth: {photo.file_name}", truth))
        return panels

    def score(self, predictions: list[Prediction], data: Photos) -> Metrics:
        if self.annotations is None:
            log.info("Nothing is scored without data.annotations.")
            return {}
        truths = {photo.id: photo.annotations for photo in data.photos}
        # Equal scores rank by image id, as in pycocotools.
        ranked = sorted(predictions, key=lambda p: (isinstance(n := numeric_id(p["id"]), str), n))
        return coco_metrics(
            [truths[p["id"]] for p in ranked],
            [p["detections"] for p in ranked],
            self.truth.categories,
            self.iou_type,
        )
