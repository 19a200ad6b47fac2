# A muster cluster. `muster check` validates this file, and `muster schema` describes it to an editor.
version: 1
name: my-cluster
kubernetes:
  distro: rke2
  version: v1.35.7+rke2r1
  prepare: true                 # install and set up whatever the image lacks
  pod-cidrs: [10.42.0.0/16]     # no machine may have an address in these two ranges
  service-cidrs: [10.43.0.0/16]
endpoint:
  internal: null                # for nodes; default: the load-balancer node, else the only server
  external: null                # for `muster kubeconfig`; default: the internal one
  # floating: 10.0.0.5          # a free address for two or more load balancers to share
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
