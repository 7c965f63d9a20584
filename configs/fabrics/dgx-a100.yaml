# NVIDIA DGX A100 with 40 GB GPUs: eight a node, each with twelve NVLinks to a switch.
# Published figures, not probed: nominal bandwidths in bytes a second, each way. `conduit probe` measures real ones.
# The rates of memory, the latencies and the NUMA domains of NICs are estimates.
version: 1
origin: published
sources:
  - "ALCF's guide to Sophia: github.com/argonne-lcf/user-guides, docs/sophia"
  - "NVLink rates: github.com/NVIDIA/nccl-tests, issue 149"
node_types:
  - name: dgx-a100
    memory: 1TB
    numa:
      - {cores: "0-15,128-143", memory: 128GB}
      - {cores: "16-31,144-159", memory: 128GB}
      - {cores: "32-47,160-175", memory: 128GB}
      - {cores: "48-63,176-191", memory: 128GB}
      - {cores: "64-79,192-207", memory: 128GB}
      - {cores: "80-95,208-223", memory: 128GB}
      - {cores: "96-111,224-239", memory: 128GB}
      - {cores: "112-127,240-255", memory: 128GB}
    gpus:
      - {model: A100, memory: 40GiB, numa: 3, nic: 0}
      - {model: A100, memory: 40GiB, numa: 3, nic: 1}
      - {model: A100, memory: 40GiB, numa: 1, nic: 2}
      - {model: A100, memory: 40GiB, numa: 1, nic: 3}
      - {model: A100, memory: 40GiB, numa: 7, nic: 4}
      - {model: A100, memory: 40GiB, numa: 7, nic: 5}
      - {model: A100, memory: 40GiB, numa: 5, nic: 6}
      - {model: A100, memory: 40GiB, numa: 5, nic: 7}
    nics:
      - {name: mlx5_0, numa: 3}
      - {name: mlx5_1, numa: 3}
      - {name: mlx5_2, numa: 1}
      - {name: mlx5_3, numa: 1}
      - {name: mlx5_4, numa: 7}
      - {name: mlx5_5, numa: 7}
      - {name: mlx5_6, numa: 5}
      - {name: mlx5_7, numa: 5}
    links:
      - {between: [host, host], paths: {gather: {bandwidth: 20e9}, rma: {bandwidth: 10e9, latency: 2e-6}}}
      - {between: [gpu*, gpu*], paths: {gather: {bandwidth: 750e9}, device_rma: {bandwidth: 750e9}}}
      - {between: [host, gpu*], paths: {gather: {bandwidth: 32e9}}}  # PCIe 4
      - {between: [nic*, network], paths: {rma: &nic {bandwidth: 25e9, latency: 3e-6}, device_rma: *nic}}
      - {between: [gpu*, switch], paths: {device_rma: {bandwidth: 300e9, latency: 1.5e-6}}}
