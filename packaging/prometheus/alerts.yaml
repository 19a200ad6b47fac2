# Example alerts for a coordinator that is scraped as the job `muster`. Tune the times to your machines' boot.
groups:
  - name: muster
    rules:
      - alert: MusterCoordinatorDown
        expr: up{job="muster"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The coordinator does not answer. The cluster runs on, and no node can join.
      - alert: MusterNoneActive
        expr: max(muster_active) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: No coordinator is active. `muster status` says what is wrong with their database.
      - alert: MusterNodeFailed
        expr: muster_nodes{phase="failed"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A node of pool {{ $labels.pool }} has failed. Run `muster status`."
      - alert: MusterPoolShort
        expr: muster_pool_ready_nodes < muster_pool_expected_nodes
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} is short of nodes. Run `muster status --pool {{ $labels.pool }}`."
      - alert: MusterNodeStuck
        expr: muster_pool_longest_wait_seconds > 30 * 60
        labels: {severity: warning}
        annotations:
          summary: "A node of pool {{ $labels.pool }} has not moved for half an hour. Run `muster status`."
      - alert: MusterMachineFallsShort
        expr: muster_nodes_with_cause{cause="machine"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A machine of pool {{ $labels.pool }} lacks a port, a GPU or a program. Run `muster status`."
      - alert: MusterFaultFound
        expr: muster_nodes_with_cause{cause=~"network|service|disk|clock|control-plane-pod"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Tests on nodes of pool {{ $labels.pool }} have found a fault ({{ $labels.cause }}). `muster status` names it."
      - alert: MusterMachinesRefused
        expr: muster_refused_machines > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Machines are being refused. `muster status` has their addresses.
      - alert: MusterSnapshotOverdue
        expr: muster_snapshot_age_seconds > 2 * (muster_snapshot_interval_seconds > 0)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The cluster has no recent snapshot, or none at all. Run `muster status`.
      - alert: MusterSnapshotsFail
        expr: muster_snapshot_failing == 1 or muster_snapshot_copy_failing == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Snapshots or their copies to the bucket keep failing. `muster status` says why.
      # A kubelet renews its own certificate later than this, so that kind is left out.
      - alert: MusterCertificateEnding
        expr: muster_certificate_expiry_timestamp_seconds{kind=~"ca|leaf"} - time() < 90 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} certificate of Kubernetes ends within 90 days. Run `muster certs`."
      - alert: MusterCertificateAboutToExpire
        expr: muster_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "A {{ $labels.kind }} certificate of Kubernetes ends within 14 days. Run `muster certs`."
      - alert: MusterHardwareFault
        expr: muster_pool_faulty_nodes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has nodes with a hardware fault. Run `muster status`."
