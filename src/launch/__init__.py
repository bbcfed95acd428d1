"""How a job's processes come to exist: in place, on this machine, or through SLURM."""
