# For `promtool test rules`: a pool that stays short alerts, and one that fills in time does not.
rule_files: [../../packaging/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'muster_pool_expected_nodes{pool="gpu"}', values: 3x30}
      - {series: 'muster_pool_ready_nodes{pool="gpu"}', values: 2x30}
      - {series: 'muster_pool_expected_nodes{pool="heads"}', values: 3x30}
      - {series: 'muster_pool_ready_nodes{pool="heads"}', values: 0x10 3x20}
    alert_rule_test:
      - alertname: MusterPoolShort
        eval_time: 25m
        exp_alerts:
          - exp_labels: {pool: gpu, severity: critical}
            exp_annotations:
              summary: Pool gpu is short of nodes. Run `muster status --pool gpu`.
  # A missing snapshot alerts as an old one does, but only where the spec has a schedule.
  - interval: 1m
    input_series:
      - {series: 'muster_snapshot_interval_seconds{instance="none"}', values: 3600x20}
      - {series: 'muster_snapshot_age_seconds{instance="none"}', values: Inf+0x20}
      - {series: 'muster_snapshot_interval_seconds{instance="recent"}', values: 3600x20}
      - {series: 'muster_snapshot_age_seconds{instance="recent"}', values: 3000+60x20}
      - {series: 'muster_snapshot_interval_seconds{instance="unscheduled"}', values: 0x20}
      - {series: 'muster_snapshot_age_seconds{instance="unscheduled"}', values: Inf+0x20}
    alert_rule_test:
      - alertname: MusterSnapshotOverdue
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: none, severity: critical}
            exp_annotations:
              summary: The cluster has no recent snapshot, or none at all. Run `muster status`.
  # The test's clock begins at 0. The CA has ten years left, a kubelet 40 days, and a leaf 14 days and 3 hours.
  - interval: 1m
    input_series:
      - {series: 'muster_certificate_expiry_timestamp_seconds{kind="ca"}', values: 315360000x240}
      - {series: 'muster_certificate_expiry_timestamp_seconds{kind="self-renewing"}', values: 3456000x240}
      - {series: 'muster_certificate_expiry_timestamp_seconds{kind="leaf"}', values: 1220400x240}
    alert_rule_test:
      - alertname: MusterCertificateEnding
        eval_time: 2h
        exp_alerts:
          - exp_labels: {kind: leaf, severity: warning}
            exp_annotations:
              summary: A leaf certificate of Kubernetes ends within 90 days. Run `muster certs`.
      - alertname: MusterCertificateAboutToExpire
        eval_time: 2h
        exp_alerts: []
      - alertname: MusterCertificateAboutToExpire
        eval_time: 4h
        exp_alerts:
          - exp_labels: {kind: leaf, severity: critical}
            exp_annotations:
              summary: A leaf certificate of Kubernetes ends within 14 days. Run `muster certs`.
