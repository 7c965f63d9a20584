# NERSC Perlmutter: four A100 a node, with four NVLinks between each two. Some nodes have 80 GB GPUs.
# Published figures, not probed: nominal bandwidths in bytes a second, each way. `conduit probe` measures real ones.
# The rates of memory, the latencies and the NUMA domains of NICs are estimates.
version: 1
origin: published
sources:
  - "docs.nersc.gov/systems/perlmutter/architecture"
  - "The GPUs' order: github.com/BLAST-WarpX/warpx, Tools/machines/perlmutter-nersc/perlmutter_gpu.sbatch"
node_types:
  - name: perlmutter
    memory: 256GB
    numa:
      - {cores: "0-15,64-79", memory: 64GB}
      - {cores: "16-31,80-95", memory: 64GB}
      - {cores: "32-47,96-111", memory: 64GB}
      - {cores: "48-63,112-127", memory: 64GB}
    gpus:
      - {model: A100, memory: 40GiB, numa: 3, nic: 0}
      - {model: A100, memory: 40GiB, numa: 2, nic: 1}
      - {model: A100, memory: 40GiB, numa: 1, nic: 2}
      - {model: A100, memory: 40GiB, numa: 0, nic: 3}
    nics:
      - {name: cxi0, numa: 3}
      - {name: cxi1, numa: 2}
      - {name: cxi2, numa: 1}
      - {name: cxi3, numa: 0}
    links:
      - {between: [host, host], paths: {gather: {bandwidth: 20e9}, rma: {bandwidth: 10e9, latency: 2e-6}}}
      - {between: [gpu*, gpu*], paths: {gather: {bandwidth: 750e9}, device_rma: {bandwidth: 750e9}}}
      - {between: [host, gpu*], paths: {gather: {bandwidth: 32e9}}}  # PCIe 4
      - {between: [nic*, network], paths: {rma: &nic {bandwidth: 25e9, latency: 3e-6}, device_rma: *nic}}
      - {between: [gpu0, gpu1], paths: &nvlink {device_rma: {bandwidth: 100e9, latency: 3e-6}}}
      - {between: [gpu0, gpu2], paths: *nvlink}
      - {between: [gpu0, gpu3], paths: *nvlink}
      - {between: [gpu1, gpu2], paths: *nvlink}
      - {between: [gpu1, gpu3], paths: *nvlink}
      - {between: [gpu2, gpu3], paths: *nvlink}
