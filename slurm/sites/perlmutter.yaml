about: Perlmutter's GPU nodes
fabric: perlmutter
gpus: 4
mpi: cray_shasta
directives: {constraint: gpu, qos: regular}
setup:
  - module load PrgEnv-gnu cray-mpich cudatoolkit craype-accel-nvidia80
environment:
  MPICH_GPU_SUPPORT_ENABLED: 1
  MPICH_OFI_NIC_POLICY: ROUND-ROBIN  # NUMA fails for ranks that are not yet bound.
  MPICH_VERSION_DISPLAY: 1
  CXI_FORK_SAFE: 1  # for environments in worker processes
  CXI_FORK_SAFE_HP: 1
  NCCL_SOCKET_IFNAME: hsn
  GLOO_SOCKET_IFNAME: hsn0
