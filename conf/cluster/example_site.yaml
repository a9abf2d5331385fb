# Copy this to conf/cluster/NAME.yaml in your project, edit it, and run with cluster=NAME.
defaults:
  - slurm
  - _self_

partition: gpu
account: my-project
timeout_min: 720
gpu_type: a100
gpu_flag: gres           # or gpus-per-node, gpus-per-task, gpus: the one that the site accepts
mpi: null                # srun's MPI flavour (`srun --mpi=list`), if the site's default does not fit
setup:                   # shell lines, run on the first node before anything else
  - module load cuda
  - export NCCL_IB_HCA=mlx5
interface: ib0           # used where network.interface is auto
