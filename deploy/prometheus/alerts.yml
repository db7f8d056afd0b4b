# Alert rules for farstack's collectors. docs/alerts.md says what to do for each, and alerts_test.yml
# tests them.
groups:
  - name: farstack
    rules:
      - alert: FarstackCollectorDown
        expr: up{job=~".*farstack.*"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            Prometheus cannot scrape the collector {{ $labels.instance }}.
          runbook: alerts.md#farstackcollectordown

      - alert: FarstackNotStoring
        expr: farstack_warning{stops="storing"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            The collector {{ $labels.instance }} cannot store samples ({{ $labels.cause }}).
          runbook: alerts.md#farstacknotstoring

      - alert: FarstackNotExpiring
        expr: farstack_warning{stops="expiring"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            The collector {{ $labels.instance }} is not deleting old samples as it should
            ({{ $labels.cause }}).
          runbook: alerts.md#farstacknotexpiring

      - alert: FarstackNotForwarding
        expr: farstack_warning{stops="forwarding"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The collector {{ $labels.instance }} cannot forward to ClickHouse, or cannot expire
            samples there.
          runbook: alerts.md#farstacknotforwarding

      - alert: FarstackForwardingBehind
        expr: >-
          farstack_forward_backlog > 10000 and delta(farstack_forward_backlog[30m]) > 0 and
          farstack_forward_failing == 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            The collector {{ $labels.instance }} stores samples faster than it forwards them.
          runbook: alerts.md#farstackforwardingbehind

      - alert: FarstackUnforwardedSamplesDropped
        expr: delta(farstack_forward_dropped_samples_total[1h]) > 0
        labels:
          severity: critical
        annotations:
          summary: >-
            The collector {{ $labels.instance }} has deleted samples that never reached
            ClickHouse.
          runbook: alerts.md#farstackunforwardedsamplesdropped

      - alert: FarstackDiskFilling
        expr: predict_linear(farstack_disk_free_bytes[6h], 24 * 3600) < 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: >-
            The disk of the collector {{ $labels.instance }} will be full within a day.
          runbook: alerts.md#farstackdiskfilling

      - alert: FarstackLogPinned
        expr: farstack_warning{cause="log_pinned"} == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            A reader makes the write-ahead log of the collector {{ $labels.instance }} grow.
          runbook: alerts.md#farstacklogpinned

      - alert: FarstackOverloaded
        expr: avg_over_time(farstack_agents_held_back[5m]) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            Batches reach the collector {{ $labels.instance }} faster than it stores them.
          runbook: alerts.md#farstackoverloaded

      - alert: FarstackSamplesLost
        expr: >-
          rate(farstack_samples_lost_total[15m]) > 0.01 * rate(farstack_samples_stored_total[15m])
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            The agents of the collector {{ $labels.instance }} lose over 1% of their samples.
          runbook: alerts.md#farstacksampleslost

      - alert: FarstackBatchesRejected
        expr: rate(farstack_batches_total{outcome=~"refused|failed"}[10m]) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            Batches keep being {{ $labels.outcome }} at the collector {{ $labels.instance }}.
          runbook: alerts.md#farstackbatchesrejected

      - alert: FarstackAgentsRefused
        expr: rate(farstack_agent_refusals_total[10m]) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            The collector {{ $labels.instance }} keeps refusing an agent's token or certificate.
          runbook: alerts.md#farstackagentsrefused

      - alert: FarstackNoAgents
        expr: sum by (job) (farstack_agents_connected) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            No agent is connected to any collector of the job {{ $labels.job }}.
          runbook: alerts.md#farstacknoagents
