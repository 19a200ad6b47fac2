# A GPU cluster on Crusoe: three RKE2 heads behind HAProxy, and two 8-GPU workers on InfiniBand.
# `muster demo` runs this spec.
version: 1
name: training
kubernetes:
  distro: rke2
  version: v1.35.7+rke2r1
  start: false
  config: {cni: canal}
endpoint:
  # The load balancer's public address: muster apply --set endpoint.external=ADDRESS
  external: null
pools:
  lb: {roles: [load-balancer], count: 1}
  heads: {roles: [control-plane, etcd], count: 3}
  gpu:
    roles: [worker]
    count: 2
    taints: ["nvidia.com/gpu=present:NoSchedule"]
    gpus: 8
    infiniband:
      ports: 8
      rate: 400
      nccl:
        NCCL_IB_QPS_PER_CONNECTION: 2
        NCCL_IB_PCI_RELAXED_ORDERING: 1
        NCCL_TOPO_FILE: /etc/crusoe/nccl_topo/h100-80gb-sxm-ib-cloud-hypervisor.xml
