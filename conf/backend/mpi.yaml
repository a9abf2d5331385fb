# @package _global_
# Any MPI, through mpi4py.
backend: mpi
