"""What the three COCO tasks share: Hugging Face's detectors and SAM, and loading by name."""

import itertools
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import nn
from torch.overrides import TorchFunctionMode

from muster import engine
from muster.data.files import Record, some
from muster.data.shapes import encode
from muster.engine import InputError

log = logging.getLogger(__name__)


class PhotoTask(engine.Task):
    """A task with one COCO file to train on, and one to evaluate on."""

    annotations: str | None
    train_annotations: str | None
    continues = False  # a run that has begun without train_annotations

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.continues = True

    @property
    def evaluates_on_training_data(self) -> bool:
        return self.train_annotations in (None, self.annotations)

    def training_annotations(self) -> str:
        """The file to train on."""
        if self.annotations is None:
            raise InputError("Training needs data.annotations and data.images, to evaluate on.")
        if not self.train_annotations and not self.continues:
            raise InputError(
                "There is nothing to train on: data.annotations is the evaluation set. Name the "
                "training set with data.train_annotations, and data.train_images if its photos "
                "lie elsewhere. To train on the evaluation set, name the same file there."
            )
        return self.train_annotations or self.annotations


CLASS_HEAD = re.compile("class|score_head")  # in the names of a detector's parameters

# DETR's checkpoints name a ResNet's weights as timm does, and timm needs torchvision.
# transformers' own ResNet has the same layers, so it takes them under these names.
RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
RESNET_KEYS = {
    r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
    r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
    **{rf"\.layer{n + 1}\.": f".encoder.stages.{n}.layers." for n in range(4)},
    **{rf"\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
    **{rf"\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
}


require = partial(engine.require, extra="coco")


@contextmanager
def quiet() -> Iterator[Any]:
    """transformers without its progress bars and advice, which every rank would print."""
    transformers = require("transformers")
    transformers.logging.disable_progress_bar()
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(level)


def load(kind: str, name: str, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained`, with a plain message where it fails."""
    with quiet() as transformers:
        try:
            return getattr(transformers, kind).from_pretrained(name, **options)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"Cannot load {name} as {kind}: {str(error).strip():.600}") from None


def load_weights(kind: str, name: str, **options: Any) -> Any:
    """A model that should be complete: random weights would score badly without a word."""
    model, report = load(kind, name, dtype=torch.float32, output_loading_info=True, **options)
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        log.warning(
            "%s lacks these weights, which start at random: %s", name, some(missing, most=5)
        )
    return model


def load_detector(
    name: str, image_size: dict[str, int] | None = None, labels: list[str] | None = None
) -> nn.Module:
    """A detector that carries its `processor`. With `labels`, it tells those apart instead."""
    config = load("AutoConfig", name)
    keys = None
    backbone = getattr(config, "backbone_config", None)
    depths = RESNET_DEPTHS.get(getattr(backbone, "backbone", ""))
    if backbone and depths and backbone.output_stride in (None, 32):
        config.backbone_config = require("transformers").ResNetConfig(
            depths=depths, out_indices=backbone.out_indices
        )
        keys = RESNET_KEYS
    model = load_weights("AutoModelForObjectDetection", name, config=config, key_mapping=keys)
    if labels is not None:
        model = _with_labels(model, labels)
    for key, parameter in model.named_parameters():
        if keys and "backbone" in key:  # as in DETR, the stem and the first stage stay fixed
            parameter.requires_grad_(bool(re.search(r"stages\.[123]", key)))
    size = {"size": dict(image_size)} if image_size else {}
    model.key_mapping = keys  # for weights in the Hub's own form
    model.processor = load("AutoImageProcessor", name, backend="pil", **size)
    return model


def plain_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _with_labels(old: Any, labels: list[str]) -> Any:
    """A copy with a new class head, in which a label that `old` knows keeps its weights."""
    config = old.config
    count = old.config.num_labels
    known = {plain_name(name): row for row, name in config.id2label.items()}
    rows = {
        n: known[plain_name(name)] for n, name in enumerate(labels) if plain_name(name) in known
    }
    config.id2label = dict(enumerate(labels))
    config.label2id = {name: n for n, name in enumerate(labels)}
    new = type(old)(config)
    state = new.state_dict()
    for key, before in old.state_dict().items():
        after = state[key]
        # With as many labels as before, only its name gives the head away.
        if before.shape != after.shape or (
            CLASS_HEAD.search(key) and len(before) in (count, count + 1)
        ):
            after[list(rows)] = before[list(rows.values())]
            after[len(labels) :] = before[count:]  # "no object", where there is such a row
        else:
            after.copy_(before)
    return new


def detect(model: Any, images: Sequence[Image], threshold: float) -> list[list[Record]]:
    """For each image its `label`, `score` and `bbox` records, best first."""
    results = []
    # Padding changes what a detector finds, so only photos of one size share a pass.
    for (width, height), same in itertools.groupby(images, lambda image: image.size):
        group = list(same)
        outputs = model(**model.processor(images=group, return_tensors="pt").to(model.device))
        # bf16 could not hold a pixel's position
        outputs.logits = outputs.logits.float()
        outputs.pred_boxes = outputs.pred_boxes.float()
        for found in model.processor.post_process_object_detection(
            outputs, threshold=threshold, target_sizes=[(height, width)] * len(group)
        ):
            columns = (found[key].tolist() for key in ("labels", "scores", "boxes"))
            records = [
                {"label": label, "score": score, "bbox": [x1, y1, x2 - x1, y2 - y1]}
                for label, score, (x1, y1, x2, y2) in zip(*columns, strict=True)
            ]
            results.append(sorted(records, key=lambda record: -record["score"]))
    return results


class Segmenter(nn.Module):
    """SAM: the mask of the thing in each box."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.sam = load_weights("SamModel", name)
        self.processor = load("SamProcessor", name, backend="pil")

    def forward(self, image: Image, boxes: list[list[float]]) -> list[Record]:
        if not boxes:
            return []
        prompts = [[[x, y, x + width, y + height] for x, y, width, height in boxes]]
        inputs = self.processor(images=image, input_boxes=prompts, return_tensors="pt")
        embedding = self.sam.get_image_embeddings(inputs["pixel_values"].to(self.sam.device))
        sizes = (inputs["original_sizes"], inputs["reshaped_input_sizes"])
        masks = []
        for few in inputs["input_boxes"].float().to(self.sam.device).split(8, dim=1):  # memory
            output = self.sam(image_embeddings=embedding, input_boxes=few, multimask_output=False)
            [full] = self.processor.post_process_masks(output.pred_masks.float(), *sizes)
            masks += [encode(mask) for mask in full[:, 0].cpu().numpy()]
        return masks


class _Repeatable(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and args[0].requires_grad:
            return func(args[0].cpu().float(), *args[1:], **kwargs).to(args[0])
        if func is F.cross_entropy and args[0].ndim > 2 and kwargs.get("reduction") != "none":
            args = args[0].movedim(1, -1).flatten(0, -2), args[1].flatten(), *args[2:]
        return func(*args, **kwargs)


def repeatable(model: nn.Module) -> AbstractContextManager[Any]:
    """In exact mode on a GPU, replaces two operations that have no deterministic form there.

    They resize a vision transformer's positions, and classify a detector's boxes.
    """
    is_needed = torch.are_deterministic_algorithms_enabled() and next(model.parameters()).is_cuda
    return _Repeatable() if is_needed else nullcontext()
