"""chatting.py's jobs in TRL. Under torchrun: `chatting_peers.py FOLDER`, which has a job.json.

Rank 0 leaves each step's loss in FOLDER/losses.json.
"""

import json
import sys
from pathlib import Path

import torch.distributed as td
import trl
from datasets import Dataset


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    config = getattr(trl, f"{job['method']}Config")(str(folder / "run"), **job["options"])
    trainer = getattr(trl, f"{job['method']}Trainer")(
        job["model"], args=config, train_dataset=Dataset.from_list(job["records"])
    )
    trainer.train()
    trainer.save_model(str(folder / "final"))
    if trainer.is_world_process_zero():
        losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        (folder / "losses.json").write_text(json.dumps(losses))
    td.barrier()
    td.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
