"""Captions whose phrases come with masks, scored as in GLaMM. See docs/shipped-tasks.md."""

import json
import logging
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from muster.data.drawing import Panel, save_samples
from muster.data.files import Id, Record
from muster.data.grounded import Scene, as_grounded, read_grounded, read_scenes
from muster.data.images import Photos
from muster.data.shapes import encode
from muster.engine import Metrics, Prediction, Task
from muster.metrics.captions import caption_metrics
from muster.metrics.grounding import Similarity, ap50, mask_ious, matched_iou, matches

from .vision import Segmenter, detect, load, load_detector, load_weights, require

log = logging.getLogger(__name__)

RECALLS = {"recall": True, "recall_skip_instead_of_stop": False}  # whether the stop rule applies


class DetectAndSegment(nn.Module):
    """The baseline: a mask for each confident box, and a caption that lists what was found."""

    def __init__(self, detector: str, segmenter: str, threshold: float) -> None:
        super().__init__()
        self.detector: Any = load_detector(detector)
        self.segmenter = Segmenter(segmenter)
        self.threshold = threshold

    def forward(self, image: Image) -> Record:
        [found] = detect(self.detector, [image], self.threshold)
        names = [self.detector.config.id2label[record["label"]] for record in found]
        phrases = [f"{'an' if name[0] in 'aeiou' else 'a'} {name}" for name in names]
        caption = f"A photo of {', '.join(dict.fromkeys(phrases))}." if phrases else "A photo."
        masks = self.segmenter(image, [record["bbox"] for record in found])
        return {"caption": caption, "phrases": phrases, "masks": masks}


def phrase_similarity(name: str) -> Similarity:
    """The cosine of two phrases' mean token vectors, [CLS] and [SEP] included."""
    tokenizer = load("AutoTokenizer", name)
    model = load_weights("AutoModel", name)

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
    def scenes(self) -> dict[Id, Scene]:
        return {scene.id: scene for scene in read_scenes(self.captions, self.masks, self.images)}

    def eval_data(self) -> Photos:
        # What scoring needs is asked for now, rather than after the last prediction.
        if self.captions:
            require("pycocoevalcap")
        if self.masks and any(scene.labels for scene in self.scenes.values()):
            require("transformers")
        return Photos(list(self.scenes.values()), self.images)

    def check(self, data: Photos) -> None:
        data.check()

    def collate(self, samples: list[tuple[Scene, Image]]) -> Any:
        return samples

    def predict(self, model: nn.Module, batch: list[tuple[Scene, Image]]) -> list[Prediction]:
        """`model(image)` gives a `caption`, its `masks` as RLE or logits, and maybe `phrases`."""
        predictions = []
        for scene, image in batch:
            output = model(image)
            masks = [
                mask if isinstance(mask, dict) else encode(torch.as_tensor(mask).cpu() > 0)
                for mask in output["masks"]
            ]
            checked = as_grounded(output | {"pred_masks": masks}, replace(scene, size=image.size))
            predictions.append({"id": scene.id, **checked})
        return predictions

    def read_predictions(self, path: Path, data: Photos) -> list[Prediction]:
        return read_grounded(path, data.photos, self.subset, masks=self.masks is not None)

    def export(self, predictions: list[Prediction], data: Photos, folder: Path) -> None:
        (results := folder / "glamm_results").mkdir(exist_ok=True)
        for p in predictions:
            result = {"image_id": p["id"], **{key: p[key] for key in p if key != "id"}}
            (results / f"{p['id']}.json").write_text(json.dumps(result))
        save_samples(folder, data, predictions[: self.pictures], self.panels)

    def panels(self, scene: Scene, prediction: Prediction) -> list[Panel]:
        def named(masks: list[Record], names: list[str]) -> list[Record]:
            names = names + [""] * len(masks)
            return [{"segmentation": mask, "label": names[n]} for n, mask in enumerate(masks)]

        found = named(prediction["pred_masks"], prediction["phrases"])
        panels = [(f"Predicted: {prediction['caption']}", found)]
        if self.captions or self.masks:
            truth = named([a["segmentation"] for a in scene.annotations], scene.labels)
            panels.insert(0, (f"Ground truth: {' '.join(scene.references[:1])}", truth))
        return panels

    def score(self, predictions: list[Prediction], data: Photos) -> Metrics:
        metrics = self.score_masks(predictions) if self.masks else {}
        if self.captions:
            references = [self.scenes[p["id"]].references for p in predictions]
            metrics |= caption_metrics([p["caption"] for p in predictions], references, self.meteor)
        if not metrics:
            log.info("Nothing is scored without data.captions or data.masks.")
        return metrics

    def score_masks(self, predictions: list[Prediction]) -> Metrics:
        # Every mask has the same score, so AP50 follows the order of the ids.
        predictions = sorted(predictions, key=lambda p: (isinstance(p["id"], str), p["id"]))
        scenes = [self.scenes[p["id"]] for p in predictions]
        truths = [s.annotations for s in scenes]
        masks = [p["pred_masks"] for p in predictions]

        metrics = {"AP50": ap50(truths, masks, credit_id_0=False)}
        if any(truth["id"] == 0 for each in truths for truth in each):
            log.warning("As in GLaMM, AP50 never credits annotation id 0. AP50_repaired does.")
            metrics["AP50_repaired"] = ap50(truths, masks, credit_id_0=True)
        ious = [
            mask_ious([truth["segmentation"] for truth in each], found)
            for each, found in zip(truths, masks, strict=True)
        ]
        metrics["mIoU"] = sum(map(matched_iou, ious)) / len(ious)

        labels = [s.labels for s in scenes]
        phrases = [p["phrases"] for p in predictions]
        if not any(labels):
            return metrics | dict.fromkeys(RECALLS)
        similar = phrase_similarity(self.text_model)
        for name, stop in RECALLS.items():
            images = zip(ious, labels, phrases, strict=True)
            found = sum(matches(*image, similar, stop) for image in images)
            metrics[name] = found / sum(map(len, labels))
        return metrics
