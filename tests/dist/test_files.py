import os
import pickle
import threading

import pytest
import torch
from torch import nn

from dist import bodies
from muster import dist


def test_a_save_makes_its_folder_and_passes_options_on(tmp_path):
    path = tmp_path / "new" / "folder" / "model.pt"
    dist.save_on_main({"w": torch.ones(2)}, str(path), _use_new_zipfile_serialization=False)
    assert torch.load(path)["w"].tolist() == [1, 1] and not path.read_bytes().startswith(b"PK")


@pytest.mark.parametrize("save", ["save_on_main", "save_on_all"])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, save):
    dist.save_on_main({"w": 1}, tmp_path / "model.pt")
    with pytest.raises(TypeError):
        getattr(dist, save)({"w": torch.ones(9), "lock": threading.Lock()}, tmp_path / "model.pt")
    assert torch.load(tmp_path / "model.pt") == {"w": 1}
    assert os.listdir(tmp_path) == ["model.pt"]


def test_a_save_goes_through_a_link(tmp_path):
    (tmp_path / "latest.pt").symlink_to("model.pt")
    dist.save_on_main(1, tmp_path / "latest.pt")
    assert (tmp_path / "latest.pt").is_symlink() and torch.load(tmp_path / "model.pt") == 1


def save_everywhere(folder):
    with dist.init() as context:
        for _ in range(context.rank + 1):  # not a collective
            dist.save_on_main(context.rank, f"{folder}/main{context.rank}.pt")
        dist.save_on_all(context.rank, f"{folder}/all{context.rank}.pt")
        dist.save_on_all(torch.full((100_000,), context.rank), f"{folder}/same.pt")


def test_who_saves(tmp_path):
    bodies.run(2, save_everywhere, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["all0.pt", "all1.pt", "main0.pt", "same.pt"]
    assert len(torch.load(tmp_path / "same.pt").unique()) == 1


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (["module.w", "w"], ["module.w", "w"]),
        (["_orig_mod.module.w"], ["w"]),
        (["module._orig_mod.w", "module._orig_mod.module.b"], ["w", "module.b"]),
        (["submodule.w"], ["submodule.w"]),
        ([], []),
    ],
)
def test_only_shared_wrappers_are_stripped(tmp_path, saved, loaded):
    torch.save({key: index for index, key in enumerate(saved)}, tmp_path / "state.pt")
    assert dist.load_state_dict(tmp_path / "state.pt") == {k: i for i, k in enumerate(loaded)}


@pytest.mark.slow
def test_a_wrapped_model_loads_strictly_into_the_plain_one(tmp_path):
    model, plain = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    dist.save_on_main(wrapped.state_dict(), tmp_path / "model.pt")
    plain.load_state_dict(dist.load_state_dict(tmp_path / "model.pt"), strict=True)
    assert torch.equal(plain[0].weight, model[0].weight.cpu())


def test_loading_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": MakesAFolder()}, tmp_path / "model.pt")
    with pytest.raises(pickle.UnpicklingError):
        dist.load_state_dict(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()
