about: a cluster of DGX A100 nodes, with a CUDA-aware Open MPI
fabric: dgx-a100
gpus: 8
mpi: pmix
environment:
  UCX_MEMTYPE_CACHE: n  # The cache can take device memory for the host's.
