# LUMI-G: four MI250X a node, on uneven Infinity Fabric links.
# Published figures, not probed: nominal bandwidths in bytes a second, each way. `conduit probe` measures real ones.
# The rates of host memory and the latencies without a source are estimates.
version: 1
origin: published
sources:
  - "LUMI user guide: github.com/Lumi-supercomputer/lumi-userguide, docs/hardware/lumig.md"
  - "Links between GCDs: github.com/ROCm/rccl, tools/topo_expl/models/topo_8p1h_3.xml"
  - "Latencies: OSU runs on LUMI, github.com/zerefwayne/thesis-benchmarks, and arXiv 2408.14090"
node_types:
  - name: lumi-g
    memory: 480GB
    numa:  # The first core of each eight is the system's.
      - {cores: "1-7,9-15", memory: 128GiB}
      - {cores: "17-23,25-31", memory: 128GiB}
      - {cores: "33-39,41-47", memory: 128GiB}
      - {cores: "49-55,57-63", memory: 128GiB}
    gpus:  # An MI250X is two of these, which share a NIC.
      - {model: MI250X GCD, memory: 64GiB, numa: 3, nic: 0}
      - {model: MI250X GCD, memory: 64GiB, numa: 3, nic: 0}
      - {model: MI250X GCD, memory: 64GiB, numa: 1, nic: 1}
      - {model: MI250X GCD, memory: 64GiB, numa: 1, nic: 1}
      - {model: MI250X GCD, memory: 64GiB, numa: 0, nic: 2}
      - {model: MI250X GCD, memory: 64GiB, numa: 0, nic: 2}
      - {model: MI250X GCD, memory: 64GiB, numa: 2, nic: 3}
      - {model: MI250X GCD, memory: 64GiB, numa: 2, nic: 3}
    nics:
      - {name: cxi0, numa: 3}
      - {name: cxi1, numa: 1}
      - {name: cxi2, numa: 0}
      - {name: cxi3, numa: 2}
    links:
      - {between: [host, host], paths: {gather: {bandwidth: 20e9}, rma: {bandwidth: 10e9, latency: 2e-6}}}
      - {between: [gpu*, gpu*], paths: {gather: {bandwidth: 800e9}, device_rma: {bandwidth: 800e9}}}  # half of 1.6 TB/s
      - {between: [host, gpu*], paths: {gather: {bandwidth: 36e9}}}
      - {between: [nic*, network], paths: {rma: &nic {bandwidth: 25e9, latency: 3.7e-6}, device_rma: *nic}}
      - {between: [gpu0, gpu1], paths: &four {device_rma: {bandwidth: 200e9, latency: 2.5e-6}}}
      - {between: [gpu2, gpu3], paths: *four}
      - {between: [gpu4, gpu5], paths: *four}
      - {between: [gpu6, gpu7], paths: *four}
      - {between: [gpu0, gpu6], paths: &two {device_rma: {bandwidth: 100e9, latency: 2.5e-6}}}
      - {between: [gpu2, gpu4], paths: *two}
      - {between: [gpu0, gpu2], paths: &one {device_rma: {bandwidth: 50e9, latency: 2.5e-6}}}
      - {between: [gpu1, gpu3], paths: *one}
      - {between: [gpu1, gpu5], paths: *one}
      - {between: [gpu3, gpu7], paths: *one}
      - {between: [gpu4, gpu6], paths: *one}
      - {between: [gpu5, gpu7], paths: *one}
