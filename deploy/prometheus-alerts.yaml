# Alert rules for Prometheus's rule_files. They expect one scrape job for each single node,
# cluster or shard, with a name that starts with "limitkv".
groups:
  - name: limitkv
    rules:
      - alert: LimitkvDown
        expr: up{job=~"limitkv.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: LimitkvNoLeader
        expr: max by (job) (limitkv_raft_leader) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no leader, and decides nothing."
      - alert: LimitkvCallsFailing
        expr: sum by (job, kind) (rate(limitkv_errors_total[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Calls to {{ $labels.job }} fail with {{ $labels.kind }}."
      - alert: LimitkvDiskFailing
        expr: limitkv_disk_failing == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} is full or stalled."
      - alert: LimitkvRefusingNewKeys
        expr: limitkv_memory_pressure > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is short of memory. Raise --max-memory, or find the flood of keys."
      - alert: LimitkvReplicaDiverged
        expr: limitkv_raft_diverged == 1
        labels: {severity: critical}
        annotations:
          summary: "The state of {{ $labels.instance }} differs from the majority's, so it no longer votes. Keep a copy of its data directory, empty it and restart."
      - alert: LimitkvShardUnreachable
        expr: max by (job, shard) (limitkv_shard_has_leader + limitkv_shard_own) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} finds no leader in shard {{ $labels.shard }}, so its calls for that shard's keys fail."
      - alert: LimitkvHomeUnreachable
        expr: limitkv_home_unreachable == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gets no answer from --upstream, which counts its global limits."
      - alert: LimitkvMemoryFillingUp
        expr: limitkv_memory_used_bytes / limitkv_memory_refusal_bytes > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of the memory at which it starts to refuse new keys."
      - alert: LimitkvMemoryLimitsDiffer
        expr: max by (job) (limitkv_memory_max_bytes) > 1.05 * min by (job) (limitkv_memory_max_bytes)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The nodes of {{ $labels.job }} differ in --max-memory. Each holds every key, so the smallest decides when all refuse new ones."
      - alert: LimitkvNotReady
        expr: limitkv_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no leader, is catching up, or cannot write."
      - alert: LimitkvVoterUnreachable
        expr: limitkv_raft_voters_reachable < limitkv_raft_voters
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach every voter. Another failure may cost the quorum."
      - alert: LimitkvFrequentElections
        expr: max by (job) (changes(limitkv_raft_term[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} keeps holding elections. Look for a slow disk, a starved CPU or a lossy network."
      - alert: LimitkvSlow
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(limitkv_batch_duration_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One batch in a hundred takes {{ $labels.instance }} over 100 ms."
      - alert: LimitkvRejectingConnections
        expr: increase(limitkv_connections_rejected_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has reached --max-clients."
      - alert: LimitkvMoveStalled
        expr: limitkv_shard_moving_slots * limitkv_shard_own > 0 unless changes(limitkv_shard_moving_slots[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Slots have stopped moving to or from shard {{ $labels.shard }}. The log of the first shard's leader says why."
      - alert: LimitkvClockSkewed
        expr: abs(limitkv_clock_skew_seconds) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The clock of {{ $labels.instance }} is {{ $value | humanizeDuration }} from the time that limits go by."
      - alert: LimitkvUpgradeUnfinished
        expr: count by (job) (count by (job, version) (limitkv_build_info)) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The nodes of {{ $labels.job }} run different releases. New commands may be refused until all run the newest."
      - alert: LimitkvEnvoyRulesNotLoading
        expr: limitkv_envoy_config_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot load --envoy-config, and goes by older rules."
      - alert: LimitkvEnvoyDomainUnknown
        expr: sum by (job) (rate(limitkv_envoy_unknown_domain_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Envoy asks {{ $labels.job }} about a domain that has no rules, so those requests are not limited."
      - alert: LimitkvProxyMisconfigured
        expr: sum by (job) (rate(limitkv_http_checks_total{outcome="misconfigured"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A proxy's checks at {{ $labels.job }} fail. Look at its password, and at the path and policy that it names."
