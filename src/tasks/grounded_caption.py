"""Captions whose phrases come with masks, scored as in GLaMM. See docs/grounded-captioning.md."""

import json
import logging
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from muster.data.coco import read_coco
from muster.data.drawing import Panel, save_samples
from muster.data.files import Id, Ids, Record, some
from muster.data.images import Photo, Photos, list_photos
from muster.data.results import grounded_text, read_grounded
from muster.data.shapes import as_rle, encode
from muster.engine import InputError, Metrics, Prediction, Task
from muster.metrics.captions import caption_metrics
from muster.metrics.detection import coco_metrics
from muster.metrics.grounding import Similarity, mask_ious, matched_iou, matches

from .vision import Segmenter, detect, load, load_detector, load_weights, require

log = logging.getLogger(__name__)


class DetectAndSegment(nn.Module):
    """The baseline: a mask for each confident box, and a caption that lists what was found."""

    def __init__(self, detector: str, segmenter: str, threshold: float) -> None:
        super().__init__()
        self.detector: Any = load_detector(detector)
        self.segmenter, self.threshold = Segmenter(segmenter), threshold

    def forward(self, image: Image) -> Record:
        [found] = detect(self.detector, [image], self.threshold)
        names = [self.detector.config.id2label[record["label"]] for record in found]
        phrases = [f"{'an' if name[0] in 'aeiou' else 'a'} {name}" for name in names]
        caption = f"A photo of {', '.join(dict.fromkeys(phrases))}." if phrases else "A photo."
        masks = self.segmenter(image, [record["bbox"] for record in found])
        return {"caption": caption, "phrases": phrases, "masks": masks}


def phrase_similarity(name: str) -> Similarity:
    """The cosine of two phrases' mean token vectors, [CLS] and [SEP] included."""
    tokenizer, model = load("AutoTokenizer", name), load_weights("AutoModel", name)

    @cache
    @torch.no_grad()
    def vector(phrase: str) -> Tensor:
        tokens = tokenizer(phrase, return_tensors="pt", truncation=True, max_length=512)
        return model(**tokens).last_hidden_state[0].mean(0)

    return lambda a, b: torch.cosine_similarity(vector(a), vector(b), dim=0).item()


@dataclass
class GroundedCaption(Task):
    images: str | None = None
    captions: str | None = None
    masks: str | None = None
    text_model: str = "google-bert/bert-base-uncased"
    meteor: bool = True
    subset: bool = False
    pictures: int = 6

    pretrained = True

    @cached_property
    def outlined(self) -> dict[Id, Photo]:
        return {p.id: p for p in read_coco(self.masks, "segm").photos} if self.masks else {}

    def eval_data(self) -> Photos:
        """The photos of the caption file, or else of the mask file, or else of the folder."""
        if self.captions is None:
            photos = list(self.outlined.values()) or list_photos(self.images)
        else:
            require("pycocoevalcap")  # now, rather than after the last prediction
            photos = read_coco(self.captions, "caption").photos
        if unfit := [p.id for p in photos if "/" in str(p.id)]:
            raise InputError(
                f"An image id names its result file, so it has no slash: {some(unfit)}"
            )
        self.references = {
            p.id: [a["caption"] for a in p.annotations if a["caption"]] for p in photos
        }
        self.labels = {p.id: p.annotations[0].get("labels") or [] for p in photos if p.annotations}
        self.truths: dict[Id, list[Record]] = {}
        if self.masks is None:
            return Photos(photos, self.images)

        known = Ids(self.outlined)
        if absent := [p.id for p in photos if known[p.id] is None]:
            raise InputError(f"{self.masks} lacks these images of {self.captions}: {some(absent)}")
        twins = {p.id: self.outlined[known[p.id]] for p in photos}
        self.truths = {id: twin.annotations for id, twin in twins.items()}
        if any(self.labels.values()):
            require("transformers")
            if odd := [
                id for id, labels in self.labels.items() if len(labels) != len(self.truths[id])
            ]:
                log.info("These images have more or fewer labels than masks: %s", some(odd))
        return Photos([replace(p, size=twins[p.id].size or p.size) for p in photos], self.images)

    def check(self, data: Photos) -> None:
        data.check()

    def collate(self, samples: list[tuple[Photo, Image]]) -> Any:
        return samples

    def predict(self, model: nn.Module, batch: list[tuple[Photo, Image]]) -> list[Prediction]:
        predictions = []
        for photo, image in batch:
            output = model(image)
            masks = [
                as_rle(
                    m if isinstance(m, dict) else encode(torch.as_tensor(m).cpu() > 0), image.size
                )
                for m in output["masks"]
            ]
            predictions.append({"id": photo.id, **grounded_text(output), "pred_masks": masks})
        return predictions

    def read_predictions(self, path: Path, data: Photos) -> list[Prediction]:
        return read_grounded(path, data.photos, self.subset, masks=self.masks is not None)

    def export(self, predictions: list[Prediction], data: Photos, folder: Path) -> None:
        (folder / "results").mkdir(exist_ok=True)
        for p in predictions:
            result = {"image_id": p["id"], **{key: p[key] for key in p if key != "id"}}
            (folder / "results" / f"{p['id']}.json").write_text(json.dumps(result))
        save_samples(folder, data, predictions[: self.pictures], self.panels)

    def panels(self, photo: Photo, prediction: Prediction) -> list[Panel]:
        def named(masks: list[Record], names: list[str]) -> list[Record]:
            names = names + [""] * len(masks)
            return [{"segmentation": mask, "label": names[n]} for n, mask in enumerate(masks)]

        masks = [truth["segmentation"] for truth in self.truths.get(photo.id, [])]
        truth = named(masks, self.labels.get(photo.id, []))
        found = named(prediction["pred_masks"], prediction["phrases"])
        panels = [(f"Predicted: {prediction['caption']}", found)]
        if self.captions or self.masks:
            panels.insert(0, (f"Ground truth: {' '.join(self.references[photo.id][:1])}", truth))
        return panels

    def score(self, predictions: list[Prediction], data: Photos) -> Metrics:
        metrics = self.score_masks(predictions) if self.masks else {}
        if self.captions:
            references = [self.references[p["id"]] for p in predictions]
            metrics |= caption_metrics([p["caption"] for p in predictions], references, self.meteor)
        return metrics

    def score_masks(self, predictions: list[Prediction]) -> Metrics:
        # Every mask has the same score, so AP50 follows the order of the ids.
        predictions = sorted(predictions, key=lambda p: (isinstance(p["id"], str), p["id"]))
        truths = [self.truths[p["id"]] for p in predictions]
        sure = {"category_id": 1, "score": 1.0}
        found = [[sure | {"segmentation": m} for m in p["pred_masks"]] for p in predictions]

        def ap50(credit_zero: bool) -> float | None:
            gts = [
                [t | {"category_id": 1, "credited": credit_zero or t["id"] != 0} for t in each]
                for each in truths
            ]
            return coco_metrics(gts, found, {1: "object"}, "segm")["AP50"]

        metrics = {"AP50": ap50(credit_zero=False)}
        if any(truth["id"] == 0 for each in truths for truth in each):
            log.warning("As in GLaMM, AP50 never credits annotation id 0. AP50_repaired does.")
            metrics["AP50_repaired"] = ap50(credit_zero=True)
        ious = [
            mask_ious([truth["segmentation"] for truth in each], p["pred_masks"])
            for each, p in zip(truths, predictions, strict=True)
        ]
        metrics["mIoU"] = sum(map(matched_iou, ious)) / len(ious)

        labels = [self.labels.get(p["id"], []) for p in predictions]
        images = list(zip(ious, labels, (p["phrases"] for p in predictions), strict=True))
        total = sum(map(len, labels))
        similar = phrase_similarity(self.text_model) if total else None
        for name, stop in ("recall", True), ("recall_skip_instead_of_stop", False):
            metrics[name] = similar and sum(matches(*i, similar, stop) for i in images) / total
        return metrics
