"""The runs that release 4cd6740 left in this folder. `record.py` wrote them."""

from pathlib import Path

HERE = Path(__file__).parent
ROUGH = "model.rough=true", "task.augment=true"
SGD = "optim=sgd", "optim.lr=0.05"
RESTARTS = "torch.optim.lr_scheduler.CosineAnnealingWarmRestarts"

# Each interrupted run's number of ranks, and its overrides.
RUNS = {
    "exact": (2, (*ROUGH, "model.branches=true", "train.exact=true")),
    "fsdp": (2, (*ROUGH, "model.tied=true", "train.strategy=fsdp")),
    "mixture": (1, ("task._target_=stored.Mixed", "task.augment=true")),
    "stream": (2, ("task._target_=toy.Tars", "task.augment=true")),
    "ema": (1, (*ROUGH, *SGD, "train.ema=0.75")),
    "llama": (1, ("task._target_=stored.HiddenStates", *SGD)),
    "frozen_groups": (
        1,
        ("task._target_=stored.FrozenGroups", f"+schedule._target_={RESTARTS}", "+schedule.T_0=9"),
    ),
}
SWEEP = "-m", "optim.lr=0.05,0.01,0.02"  # One job finished, one stopped, and one never began.


def write_data(folder, write_tars):
    """The files that the stream and the mixture read, if `folder` is the working folder."""
    write_tars(folder / "tars", [12, 0, 1, 7, 3])
    (folder / "records.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(23)))
