version: 1
origin: probed
node_types:
- name: type0
  hosts: [node1]
  memory: 23284465664
  numa:
  - {cores: 0-1, memory: 25276149760}
  nics:
  - {name: eth0}
  links:
  - between: [host, host]
    paths:
      gather: {bandwidth: 23600000000.0, latency: 2.6e-06}
      two_sided: {bandwidth: 19700000000.0, latency: 3.3e-05}
      rma: {bandwidth: 43500000000.0, latency: 6.7e-05}
  - between: [nic*, network]
    paths:
      two_sided: {bandwidth: 95700000.0, latency: 6.8e-05}
      rma: {bandwidth: 95600000.0, latency: 6.8e-05}
  - between: [network, nic*]
    paths:
      two_sided: {bandwidth: 71800000.0, latency: 8.2e-05}
      rma: {bandwidth: 71700000.0, latency: 0.00013}
- name: type1
  hosts: [node2]
  memory: 23284465664
  numa:
  - {cores: 0-1, memory: 25276149760}
  nics:
  - {name: eth0}
  links:
  - between: [host, host]
    paths:
      gather: {bandwidth: 23600000000.0, latency: 2.6e-06}
      two_sided: {bandwidth: 19700000000.0, latency: 3.3e-05}
      rma: {bandwidth: 43500000000.0, latency: 6.7e-05}
  - between: [nic*, network]
    paths:
      two_sided: {bandwidth: 12000000.0, latency: 0.00023}
      rma: {bandwidth: 12000000.0, latency: 0.00017}
  - between: [network, nic*]
    paths:
      two_sided: {bandwidth: 95700000.0, latency: 6.8e-05}
      rma: {bandwidth: 95600000.0, latency: 6.8e-05}
- name: type2
  hosts: [node3]
  memory: 23284465664
  numa:
  - {cores: 0-1, memory: 25276149760}
  nics:
  - {name: eth0}
  links:
  - between: [host, host]
    paths:
      gather: {bandwidth: 23600000000.0, latency: 2.6e-06}
      two_sided: {bandwidth: 19700000000.0, latency: 3.3e-05}
      rma: {bandwidth: 43500000000.0, latency: 6.7e-05}
  - between: [nic*, network]
    paths:
      two_sided: {bandwidth: 71800000.0, latency: 8.2e-05}
      rma: {bandwidth: 71700000.0, latency: 0.00013}
  - between: [network, nic*]
    paths:
      two_sided: {bandwidth: 95700000.0, latency: 9.9e-05}
      rma: {bandwidth: 95600000.0, latency: 0.00012}
