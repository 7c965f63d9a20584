about: a CPU cluster
mpi: pmi2  # For Open MPI, submit with SLURM_MPI_TYPE=pmix.
