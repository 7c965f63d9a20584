about: Frontier, from OLCF's user guide
fabric: frontier
gpus: 8
mpi: cray_shasta
directives: {partition: batch}
setup:
  - module load PrgEnv-gnu/8.7.0 cpe/26.03 rocm/7.0.2 rccl-net-plugin craype-accel-amd-gfx90a
  - export LD_LIBRARY_PATH="$CRAY_LD_LIBRARY_PATH:$LD_LIBRARY_PATH" ROCM_HOME="$ROCM_PATH"
environment:
  MPICH_GPU_SUPPORT_ENABLED: 1
  MPICH_OFI_NIC_POLICY: ROUND-ROBIN  # NUMA fails for ranks that are not yet bound.
  MPICH_VERSION_DISPLAY: 1
  CXI_FORK_SAFE: 1  # for environments in worker processes
  CXI_FORK_SAFE_HP: 1
  NCCL_SOCKET_IFNAME: hsn0,hsn1,hsn2,hsn3
  GLOO_SOCKET_IFNAME: hsn0
