"""What srun starts for each rank: `python -m muster.launch RUN/slurm/job.json`."""

import os
import sys
from pathlib import Path

from muster.dist import detect
from muster.runs.files import read_json

from . import worker
from .job import Job

if __name__ == "__main__":
    job = Job.from_json(read_json(Path(sys.argv[1])))
    sys.exit(worker.run(job, detect(os.environ, "slurm")))
