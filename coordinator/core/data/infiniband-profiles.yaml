# Defaults for `infiniband.profile`. No profile names a device: ports are chosen by link layer and rate,
# which also leaves out a B200's slower ports and its NVSwitch bridges.

# The NCCL variables, the names of the topology files from the H100 on, and the GB200's counts are
# from the NCCL test jobs in github.com/crusoecloud/solutions-library, at 8becda6.
crusoe-a100:
  gpus: 8
  infiniband:
    ports: 8
    rate: 200
    topology: {path: /etc/crusoe/nccl_topo/a100-80gb-sxm-ib-cloud-hypervisor.xml}
    nccl: &virtual-functions
      NCCL_IB_MERGE_VFS: 0
      NCCL_IB_PCI_RELAXED_ORDERING: 1
crusoe-h100:
  gpus: 8
  infiniband:
    ports: 8
    rate: 400
    topology: {path: /etc/crusoe/nccl_topo/h100-80gb-sxm-ib-cloud-hypervisor.xml}
    # As in Crusoe's own NCCL test jobs, which are the same for this type and the later ones.
    nccl: &crusoe-tests
      <<: *virtual-functions
      NCCL_IBEXT_DISABLE: 1
      NCCL_IB_QPS_PER_CONNECTION: 2
      NCCL_IB_SL: 1
      NCCL_IB_SPLIT_DATA_ON_QPS: 0
      NCCL_NVLS_ENABLE: 1
crusoe-h200:
  gpus: 8
  infiniband:
    ports: 8
    rate: 400
    topology: {path: /etc/crusoe/nccl_topo/h200-141gb-sxm-ib-cloud-hypervisor.xml}
    nccl: *crusoe-tests
  added-nccl: &added
    [NCCL_IBEXT_DISABLE, NCCL_IB_QPS_PER_CONNECTION, NCCL_IB_SL, NCCL_IB_SPLIT_DATA_ON_QPS, NCCL_NVLS_ENABLE]
crusoe-b200:
  gpus: 8
  infiniband:
    ports: 8
    rate: 400
    topology: {path: /etc/crusoe/nccl_topo/b200-180gb-sxm-ib-cloud-hypervisor.xml}
    nccl: *crusoe-tests
  added-nccl: *added
crusoe-b300:
  gpus: 8
  infiniband:
    ports: 8
    # Crusoe does not publish this type's rate, so this is the least that its adapters can have.
    rate: 400
    topology: {path: /etc/crusoe/nccl_topo/b300-288gb-sxm-ib-cloud-hypervisor.xml}
    nccl: *crusoe-tests
# Crusoe's job for this type sets no topology file and tunes nothing. It does not give the rate.
crusoe-gb200: {gpus: 4, infiniband: {ports: 4}}

# The counts and rates are from the folder conf of github.com/Azure/azurehpc-health-checks, at 0e0a1ac.
# Its files are nd96amsr_a100_v4, nd96isr_h100_v5, nd96isr_h200_v5 and nd96isr_mi300x_v5.
azure-a100: {gpus: 8, infiniband: {ports: 8, rate: 200}}
azure-h100: {gpus: 8, infiniband: {ports: 8, rate: 400}}
azure-h200: {gpus: 8, infiniband: {ports: 8, rate: 400}}
azure-mi300x: {gpus: 8, infiniband: {ports: 8, rate: 400}}

# The counts are from torchx/specs/named_resources_aws.py in github.com/meta-pytorch/torchx. They are
# the most that a machine can have, so set `ports` if you attach fewer. The first also fits p5e.
aws-p5: {gpus: 8, infiniband: {link: efa, ports: 32}}
aws-p5en: {gpus: 8, infiniband: {link: efa, ports: 16}}
