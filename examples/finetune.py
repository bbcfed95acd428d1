"""Fine-tunes an image classifier, with balanced classes, layer decay and growing pictures.

The folder holds train/, val/ and test/, and each of those a folder of pictures for each class.

python train.py --config-dir examples task=finetune data.folder=DIR
"""

import inspect
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils.data import WeightedRandomSampler
from transformers import AutoImageProcessor, AutoModelForImageClassification

from muster.data import ImageFolder
from muster.data.images import open_image
from muster.engine import InputError, Metrics, Prediction, Task

Batch = tuple[Tensor, Tensor]


def classifier(name: str, classes: list[str]) -> nn.Module:
    """A model from the Hugging Face Hub or a folder, with a head for these classes."""
    return AutoModelForImageClassification.from_pretrained(
        name,
        id2label=dict(enumerate(classes)),
        label2id={label: number for number, label in enumerate(classes)},
        ignore_mismatched_sizes=True,
        dtype=torch.float32,
    )


def classes_in(folder: Path) -> list[str]:
    names = sorted(path.name for path in folder.glob("[!.]*") if path.is_dir())
    if not names:
        raise InputError(f"{folder} has no folder for each class. Check data.folder.")
    return names


class ClassFolders:
    """Pictures with their labels. With `augment`, each is a random crop."""

    def __init__(
        self, folder: Path, classes: list[str], sizes: Sequence[int], augment: bool
    ) -> None:
        """`sizes` has one for each epoch, and the last holds from then on."""
        self.files = []
        self.labels = []
        for name in classes_in(folder):
            if name not in classes:
                raise InputError(f"{folder / name} is of a class that train/ lacks.")
            files = [Path(path) for _, path in ImageFolder(folder / name)]
            self.files += files
            self.labels += [classes.index(name)] * len(files)
        self.sizes = sizes
        self.size = sizes[-1]
        self.augment = augment

    def set_epoch(self, epoch: int) -> None:
        self.size = self.sizes[min(epoch, len(self.sizes) - 1)]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        picture = open_image(self.files[index])
        bleed = 0.0625  # the share that is cut from each edge
        centre = 0.5, 0.5
        if self.augment:
            bleed = random.uniform(0, 0.2)
            centre = random.random(), random.random()
            picture = ImageOps.mirror(picture) if random.random() < 0.5 else picture
        square = ImageOps.fit(picture, (self.size,) * 2, Image.Resampling.BICUBIC, bleed, centre)
        return torch.from_numpy(np.array(square)).permute(2, 0, 1), self.labels[index]


@dataclass
class FineTuning(Task):
    folder: str
    sizes: list[int]
    layer_decay: float

    def __post_init__(self) -> None:
        self.root = Path(self.folder).expanduser()
        self.classes = classes_in(self.root / "train")

    def train_data(self) -> ClassFolders:
        return ClassFolders(self.root / "train", self.classes, self.sizes, augment=True)

    def eval_data(self) -> ClassFolders:
        return ClassFolders(self.root / "val", self.classes, self.sizes, augment=False)

    def test_data(self) -> ClassFolders:
        return ClassFolders(self.root / "test", self.classes, self.sizes, augment=False)

    def sampler(self, data: ClassFolders, epoch: int) -> WeightedRandomSampler:
        counts = Counter(data.labels)
        return WeightedRandomSampler([1 / counts[label] for label in data.labels], len(data))

    def build_model(self, make: Callable[..., nn.Module]) -> nn.Module:
        model = make(classes=self.classes)
        self.image_processor = AutoImageProcessor.from_pretrained(model.name_or_path)
        return model

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """What follows the last block has the full rate, and each step down has less."""
        blocks = self.blocks(model)
        depths = {p: depth for depth, block in enumerate(blocks, 1) for p in block.parameters()}
        groups: dict[tuple[int, bool], dict[str, Any]] = {}
        outside = 0  # the depth of what is in no block: first the stem, and then the head
        for parameter in model.parameters():
            outside = len(blocks) + 1 if parameter in depths else outside
            depth = depths.get(parameter, outside)
            options = {"lr_scale": self.layer_decay ** (len(blocks) + 1 - depth)}
            if parameter.ndim == 1:
                options["weight_decay"] = 0.0
            group = groups.setdefault((depth, parameter.ndim == 1), {"params": [], **options})
            group["params"].append(parameter)
        return list(reversed(groups.values()))  # The first group's rate is the one that is logged.

    def logits(self, model: nn.Module, pictures: Tensor) -> Tensor:
        mean = torch.tensor(self.image_processor.image_mean, device=pictures.device)
        std = torch.tensor(self.image_processor.image_std, device=pictures.device)
        pixels = (pictures / 255 - mean[:, None, None]) / std[:, None, None]
        if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            return model(pixels, interpolate_pos_encoding=True).logits  # A ViT has one size.
        return model(pixels).logits

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        pictures, labels = batch
        logits = self.logits(model, pictures)
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.1), len(labels)

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        return [{"label": label} for label in self.logits(model, batch[0]).argmax(1).tolist()]

    def score(self, predictions: list[Prediction], data: ClassFolders) -> Metrics:
        labels = np.array(data.labels[: len(predictions)])
        is_right = labels == [one["label"] for one in predictions]
        recalls = [is_right[labels == label].mean() for label in np.unique(labels)]
        return {"balanced_accuracy": float(np.mean(recalls)), "accuracy": float(is_right.mean())}
