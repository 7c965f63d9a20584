about: LUMI-G, from LUMI's user guide
fabric: lumi-g
gpus: 8
mpi: cray_shasta
directives: {partition: standard-g, mem: 0}
setup:
  - module load LUMI/25.03 PrgEnv-amd rocm craype-accel-amd-gfx90a
  - export ROCM_HOME="$ROCM_PATH"
environment:
  MPICH_GPU_SUPPORT_ENABLED: 1
  MPICH_OFI_NIC_POLICY: ROUND-ROBIN  # NUMA fails for ranks that are not yet bound.
  MPICH_VERSION_DISPLAY: 1
  CXI_FORK_SAFE: 1  # for environments in worker processes
  CXI_FORK_SAFE_HP: 1
  FI_CXI_DISABLE_CQ_HUGETLB: 1
  NCCL_NET_GDR_LEVEL: 3
  NCCL_SOCKET_IFNAME: hsn
  GLOO_SOCKET_IFNAME: hsn0
