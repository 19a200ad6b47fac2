# A muster cluster. `muster check` validates this file, and `muster schema` describes it to an editor.
version: 1
name: my-cluster
kubernetes:
  distro: kubeadm               # kubeadm | rke2 | k3s | none
  version: v1.34.3              # the image needs a kubeadm of the same minor version
  pod-cidrs: [10.42.0.0/16]
  service-cidrs: [10.43.0.0/16]
endpoint:
  internal: null                # for nodes; default: the load-balancer node, else the only server
  external: null                # for `muster kubeconfig`; default: the internal one
pools:
  lb: {roles: [load-balancer], count: 1}
  heads: {roles: [control-plane, etcd], count: 3}
  workers: {roles: [worker], count: 2}
