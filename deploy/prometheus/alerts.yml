# Rules for the routers' /metrics, which docs/metrics.md describes. They suit one fleet: for
# several in one Prometheus, add the label that tells them apart to each `by` and `on`.
# Routers count their own requests, so those are summed. All report the same replicas, so those
# are taken with `max`.
groups:
  - name: kvmesh-rates
    rules:
      - record: kvmesh:request_hit_rate:5m
        expr: |
          sum by (tenant, model, model_version, adapter) (rate(kvmesh_hit_requests_total[5m]))
          / sum by (tenant, model, model_version, adapter) (rate(kvmesh_requests_total[5m]))
      - record: kvmesh:token_reuse:5m
        expr: |
          sum by (tenant, model, model_version, adapter) (rate(kvmesh_reused_tokens_total[5m]))
          / sum by (tenant, model, model_version, adapter) (rate(kvmesh_prompt_tokens_total[5m]))
      - record: kvmesh:work_saved:5m
        expr: |
          sum by (tenant, model, model_version, adapter) (rate(kvmesh_saved_work_seconds_total[5m]))
          / sum by (tenant, model, model_version, adapter) (rate(kvmesh_work_seconds_total[5m]))

  - name: kvmesh-correctness
    rules:
      - alert: KVMeshVerificationMismatch
        # Not a rate, which would miss one that came before the first scrape.
        expr: |
          max by (replica) (kvmesh_replica_verification_mismatches_total) > 0
          unless max by (replica) (kvmesh_replica_verification_mismatches_total)
            == max by (replica) (kvmesh_replica_verification_mismatches_total offset 1h)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.replica }} was served KV that differs from its recomputation."
          action: >-
            Caches are purged and the source no longer shares. Find it in `kvmesh status`, replace
            it, and run `kvmesh verify` before `kvmesh sharing on`.

      - alert: KVMeshHitsJumpedAfterVersionChange
        # A new version starts cold, so its reuse should be below the old one's, not far above.
        expr: |
          (
            sum by (model, adapter, model_version, adapter_version) (rate(kvmesh_reused_tokens_total[5m]))
            / sum by (model, adapter, model_version, adapter_version) (rate(kvmesh_prompt_tokens_total[5m]))
            unless
            sum by (model, adapter, model_version, adapter_version) (rate(kvmesh_requests_total[1h] offset 15m)) > 0
          )
          - on (model, adapter) group_left ()
          (
            sum by (model, adapter) (rate(kvmesh_reused_tokens_total[1h] offset 15m))
            / sum by (model, adapter) (rate(kvmesh_prompt_tokens_total[1h] offset 15m))
          ) > 0.25
          and sum by (model, adapter, model_version, adapter_version) (increase(kvmesh_requests_total[5m])) > 50
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            Token reuse of {{ or $labels.adapter $labels.model }} rose by
            {{ $value | humanizePercentage }} of all tokens under a new version. The hits may be wrong.
          action: >-
            Run `kvmesh verify`. If it fails, run `kvmesh sharing off` and `kvmesh purge`. If it
            passes, the traffic has changed.

      - alert: KVMeshReplicaOnOldAdapterVersion
        expr: max by (replica) (kvmesh_replica_stale_adapters) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} has missed an adapter's update."
          action: >-
            It is sent the new version before it serves it. Run `kvmesh adapter load` again, and
            read its log if that fails.

      - alert: KVMeshRoutersDisagreeOnAdapterVersion
        expr: count by (adapter) (group by (adapter, adapter_version) (kvmesh_adapter_info)) > 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Routers know different versions of {{ $labels.adapter }}."
          action: >-
            The router with kvmesh_control_confirmed 0 refuses adapters. Restore its way to the
            controller, and check that both have one KVMESH_ADMIN_KEY.

  - name: kvmesh-savings
    rules:
      - alert: KVMeshHitsCollapsed
        expr: |
          sum by (model) (rate(kvmesh_reused_tokens_total[10m])) / sum by (model) (rate(kvmesh_prompt_tokens_total[10m]))
          < 0.5 * (
            sum by (model) (rate(kvmesh_reused_tokens_total[3h] offset 30m))
            / sum by (model) (rate(kvmesh_prompt_tokens_total[3h] offset 30m))
            > 0.1
          )
          and sum by (model) (increase(kvmesh_requests_total[10m])) > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Token reuse of {{ $labels.model }} has fallen by over half, to {{ $value | humanizePercentage }}."
          action: >-
            See which cause grew in kvmesh_computed_tokens_total. For "new", give two requests to
            `kvmesh explain`; for "evicted", add capacity.

      - alert: KVMeshFetchesFailing
        expr: |
          max by (replica) (
            sum without (kind) (increase(kvmesh_replica_errors_total{kind=~"fetch|checksum|load|disk_read"}[10m]))
          ) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} recomputes prefixes because its reads fail."
          action: >-
            Its log names the peer or the disk. Run `kvmesh doctor`, and take a bad peer out with
            `kvmesh sharing off --replica`.

      - alert: KVMeshRequestsBypassTheStore
        expr: max by (replica, reason) (rate(kvmesh_replica_bypassed_requests_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.replica }} bypass the store because of {{ $labels.reason }}."
          action: Answers are right but nothing is shared. Look the reason up in docs/vllm.md.

      - alert: KVMeshSlowTransport
        expr: max by (replica) (kvmesh_replica_slow_transport) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} reads by TCP where shared memory or RDMA should work."
          action: Run `kvmesh doctor`, and see docs/tiers.md for what containers and UCX need.

  - name: kvmesh-service
    rules:
      - alert: KVMeshNoReplicaReady
        expr: kvmesh_ready_replicas == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The router {{ $labels.instance }} has no replica to send to."
          action: Run `kvmesh status`, and read the workers' logs.

      - alert: KVMeshRequestsFailing
        expr: |
          sum(rate(kvmesh_outcomes_total{outcome="failed"}[5m])) / sum(rate(kvmesh_outcomes_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
          action: Read `replica` and `failure` in GET /admin/requests, and that replica's log.

      - alert: KVMeshRedisDown
        expr: kvmesh_redis_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Redis does not answer {{ $labels.instance }}, so replicas use only their own caches."
          action: Restart Redis or restore the way to it. Replicas fill the index again themselves.

      - alert: KVMeshLogLinesDropped
        expr: |
          increase(kvmesh_request_log_dropped_total[10m]) > 0
          or max by (replica) (increase(kvmesh_replica_errors_total{kind="audit_line_dropped"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.replica $labels.instance }} cannot write its request or audit log."
          action: Free the disk under the log, or move the log to a faster one.
