from types import SimpleNamespace

import pytest
import torch
from coco.made import instances, paint, tiny_captioner, tiny_detector, tiny_sam, write


@pytest.fixture(scope="session")
def blocks(tmp_path_factory):
    """Paths, as strings, of five photos of blocks, their annotations, and tiny models."""
    root, file = tmp_path_factory.mktemp("blocks"), instances()
    encoder, decoder = tiny_captioner(root)
    paths = {
        "annotations": write(root / "truth.json", file),
        "images": paint(file, root / "images"),
        "detector": tiny_detector(root / "detector", ["Blue", "pink", "red"]),
        "sam": tiny_sam(root / "sam"),
        "encoder": encoder,
        "decoder": decoder,
    }
    return SimpleNamespace(**{name: str(path) for name, path in paths.items()})


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """As in a run. On a busy machine, torch's threads spend their time waiting for each other."""
    torch.set_num_threads(1)
