# Submit with sbatch. The other keys of cluster are in docs/config.md.
kind: slurm
