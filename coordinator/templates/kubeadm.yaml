# A muster cluster. `muster check` validates this file, and `muster schema` describes it to an editor.
version: 1
name: my-cluster
kubernetes:
  distro: kubeadm
  version: v1.34.3
  prepare: true                 # install and set up whatever the image lacks
  pod-cidrs: [10.42.0.0/16]     # no machine may have an address in these two ranges
  service-cidrs: [10.43.0.0/16]
endpoint:
  internal: null                # for nodes; default: the load-balancer node, else the only server
  external: null                # for `muster kubeconfig`; default: the internal one
  # floating: 10.0.0.5          # a free address for two or more load balancers to share
  # local: true                 # kubelets outlast the load balancer, through an HAProxy on each node
network:
  node-cidrs: []                # the machines' private range, if their default route is on another
snapshots:
  every: 6h                     # and before each upgrade or removal of a server
  keep: 28                      # on the coordinator's disk; add `s3` for a copy elsewhere
certificates:
  renew: automatic              # well before they end; `manual` only warns
pools:
  lb: {roles: [load-balancer], count: 1}
  heads: {roles: [control-plane, etcd], count: 3}
  workers: {roles: [worker], count: 2}
addons:
  # The network plugin. Nodes turn Ready only once they have one.
  - name: flannel
    template: true
    chart:
      repository: https://flannel-io.github.io/flannel
      version: v0.28.9
      namespace: kube-flannel
      values:
        podCidr: "{{ cluster.pod_cidrs[0] }}"
        flannel:
          # The last makes pod traffic follow `node-cidrs`, or the default route if there are none.
          args: [--ip-masq, --kube-subnet-mgr, "--iface-regex={{ cluster.node_address_regex }}"]
