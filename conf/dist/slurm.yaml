# Joins an srun step, starts one in an allocation, or submits. See docs/launching.md.
defaults:
  - auto
  - _self_

launcher: slurm
nodes: null # default: 1, or the allocation's
nproc: null # ranks a node; default: one for each GPU, or the allocation's tasks
gpus: null # a node, as 4 or a100:4
cpus: null # a rank; default: 4 with GPUs, unless the site has a default
time: null # in quotes: "12:00:00"

# These go to sbatch as they are, and so does any key that you add: +dist.constraint=a100.
partition: null
account: null
qos: null
mem: null

srun: {} # further options of srun, such as {cpu_bind: cores}
setup: [] # shell lines to run first, such as "module load cuda"
prefix: [] # words before the interpreter, such as [apptainer, exec, --nv, image.sif]
python: null # default: the one that submits

submit: false # submit a new job even from inside one, such as Jupyter's
wait: true # follow the log, and exit with the job's outcome
dry_run: false # only print the batch script
parallel: null # jobs of a sweep that run at once
retries: 0 # how often the ranks start again in the same allocation, after one died or hung
min_nodes: null # after a node is lost, go on if so many are left; default: all
max_restarts: 10 # how often the job goes back into the queue
save_seconds: 120 # how long before the time limit the job saves and requeues
snapshot_mb: 100 # the most code that is copied
snapshot_exclude: [] # glob patterns of files and folders to leave out
