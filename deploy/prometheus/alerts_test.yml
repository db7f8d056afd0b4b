# For `promtool test rules`. In each test the instance "bad" has a fault that lasts and then ends. The
# instance "good" has one that is brief or harmless, and must raise no alert by itself.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: up{job="farstack",instance="bad"}
        values: 0x19 1x60
      - series: up{job="farstack",instance="good"}
        values: 1 0 0 1x60
    alert_rule_test:
      - {alertname: FarstackCollectorDown, eval_time: 4m}
      - alertname: FarstackCollectorDown
        eval_time: 10m
        exp_alerts:
          - exp_labels:
              severity: critical
              job: farstack
              instance: bad
            exp_annotations:
              summary: Prometheus cannot scrape the collector bad.
              runbook: alerts.md#farstackcollectordown
      - {alertname: FarstackCollectorDown, eval_time: 25m}

  - interval: 1m
    input_series:
      - series: farstack_warning{job="farstack",instance="bad",cause="disk_full",stops="storing"}
        values: 1x19 0x60
      - series: farstack_warning{job="farstack",instance="good",cause="disk_full",stops="storing"}
        values: 0 1 0x60
    alert_rule_test:
      - {alertname: FarstackNotStoring, eval_time: 1m}
      - alertname: FarstackNotStoring
        eval_time: 5m
        exp_alerts:
          - exp_labels:
              severity: critical
              job: farstack
              instance: bad
              cause: disk_full
              stops: storing
            exp_annotations:
              summary: The collector bad cannot store samples (disk_full).
              runbook: alerts.md#farstacknotstoring
      - {alertname: FarstackNotStoring, eval_time: 25m}

  - interval: 1m
    input_series:
      - series: farstack_warning{job="farstack",instance="bad",cause="retention_failing",stops="expiring"}
        values: 1x19 0x60
      - series: farstack_warning{job="farstack",instance="good",cause="retention_failing",stops="expiring"}
        values: 1x10 0x60
    alert_rule_test:
      - {alertname: FarstackNotExpiring, eval_time: 14m}
      - alertname: FarstackNotExpiring
        eval_time: 18m
        exp_alerts:
          - exp_labels:
              severity: warning
              job: farstack
              instance: bad
              cause: retention_failing
              stops: expiring
            exp_annotations:
              summary: The collector bad is not deleting old samples as it should (retention_failing).
              runbook: alerts.md#farstacknotexpiring
      - {alertname: FarstackNotExpiring, eval_time: 25m}

  - interval: 1m
    input_series:
      - series: farstack_warning{job="farstack",instance="bad",cause="forwarding_failing",stops="forwarding"}
        values: 1x19 0x60
      - series: farstack_warning{job="farstack",instance="good",cause="forwarding_failing",stops="forwarding"}
        values: 1x5 0x60
    alert_rule_test:
      - {alertname: FarstackNotForwarding, eval_time: 9m}
      - alertname: FarstackNotForwarding
        eval_time: 15m
        exp_alerts:
          - exp_labels:
              severity: warning
              job: farstack
              instance: bad
              cause: forwarding_failing
              stops: forwarding
            exp_annotations:
              summary: The collector bad cannot forward to ClickHouse, or cannot expire samples there.
              runbook: alerts.md#farstacknotforwarding
      - {alertname: FarstackNotForwarding, eval_time: 25m}

  - interval: 1m
    input_series:
      - series: farstack_forward_backlog{job="farstack",instance="bad"}
        values: 20000+1000x59 0x60
      - series: farstack_forward_backlog{job="farstack",instance="good"}
        values: 900000-1000x120
      - series: farstack_forward_failing{job="farstack",instance="bad"}
        values: 0x120
      - series: farstack_forward_failing{job="farstack",instance="good"}
        values: 0x120
    alert_rule_test:
      - {alertname: FarstackForwardingBehind, eval_time: 25m}
      - alertname: FarstackForwardingBehind
        eval_time: 40m
        exp_alerts:
          - exp_labels:
              severity: warning
              job: farstack
              instance: bad
            exp_annotations:
              summary: The collector bad stores samples faster than it forwards them.
              runbook: alerts.md#farstackforwardingbehind
      - {alertname: FarstackForwardingBehind, eval_time: 65m}

  - interval: 1m
    input_series:
      - series: farstack_forward_dropped_samples_total{job="farstack",instance="bad"}
        values: 0x9 500x120
      - series: farstack_forward_dropped_samples_total{job="farstack",instance="good"}
        values: 500x130
    alert_rule_test:
      - {alertname: FarstackUnforwardedSamplesDropped, eval_time: 5m}
      - alertname: FarstackUnforwardedSamplesDropped
        eval_time: 15m
        exp_alerts:
          - exp_labels:
              severity: critical
              job: farstack
              instance: bad
            exp_annotations:
              summary: The collector bad has deleted samples that never reached ClickHouse.
              runbook: alerts.md#farstackunforwardedsamplesdropped
      - {alertname: FarstackUnforwardedSamplesDropped, eval_time: 80m}

  - interval: 1m
    input_series:
      - series: farstack_disk_free_bytes{job="farstack",instance="bad"}
        values: 1000000-2000x119 1000000x500
      - series: farstack_disk_free_bytes{job="farstack",instance="good"}
        values: 1000000-10x620
    alert_rule_test:
      - {alertname: FarstackDiskFilling, eval_time: 50m}
      - alertname: FarstackDiskFilling
        eval_time: 100m
        exp_alerts:
          - exp_labels:
              severity: warning
              job: farstack
              instance: bad
            exp_annotations:
              summary: The disk of the collector bad will be full within a day.
              runbook: alerts.md#farstackdiskfilling
      - {alertname: FarstackDiskFilling, eval_time: 600m}

  - interval: 1m
    input_series:
      - series: farstack_warning{job="farstack",instance="bad",cause="log_pinned",stops="nothing"}
        values: 1x39 0x60
      - series: farstack_warning{job="farstack",instance="good",cause="log_pinned",stops="nothing"}
        values: 1x10 0x90
    alert_rule_test:
      - {alertname: FarstackLogPinned, eval_time: 25m}
      - alertname: FarstackLogPinned
        eval_time: 35m
        exp_alerts:
          - exp_labels:
              severity: warning
              job: farstack
              instance: bad
              cause: log_pinned
              stops: nothing
            exp_annotations:
              summary: A reader makes the write-ahead log of the collector bad grow.
              runbook: alerts.md#farstacklogpinned
      - {alertname: FarstackLogPinned, eval_time: 45m}

  - interval: 1m
    input_series:
      - series: farstack_agents_held_back{job="farstack",instance="bad"}
        values: 3x39 0x60
      - series: farstack_agents_held_back{job="farstack",instance="good"}
        values: 900x10 0x90
    alert_rule_test:
      - {alertname: FarstackOverloaded, eval_time: 25m}
      - alertname: FarstackOverloaded
        eval_time: 35m
        exp_alerts:
          - exp_labels:
              severity: warning
              job: farstack
              instance: bad
            exp_annotations:
              summary: Batches reach the collector bad faster than it stores them.
              runbook: alerts.md#farstackoverloaded
      - {alertname: FarstackOverloaded, eval_time: 50m}

  - interval: 1m
    input_series:
      - series: farstack_samples_lost_total{job="farstack",instance="bad"}
        values: 0+50x39 2000x60
      - series: farstack_samples_lost_total{job="farstack",instance="good"}
        values: 0+5x100
      - series: farstack_samples_stored_total{job="farstack",instance="bad"}
        values: 0+1000x100
      - series: farstack_samples_stored_total{job="farstack",instance="good"}
        values: 0+1000x100
    alert_rule_test:
      - {alertname: FarstackSamplesLost, eval_time: 25m}
      - alertname: FarstackSamplesLost
        eval_time: 35m
        exp_alerts:
          - exp_labels:
              severity: warning
              job: farstack
              instance: bad
            exp_annotations:
              summary: The agents of the collector bad lose over 1% of their samples.
              runbook: alerts.md#farstacksampleslost
      - {alertname: FarstackSamplesLost, eval_time: 60m}

  - interval: 1m
    input_series:
      - series: farstack_batches_total{job="farstack",instance="bad",outcome="refused"}
        values: 0+1x39 40x60
      - series: farstack_batches_total{job="farstack",instance="good",outcome="refused"}
        values: 0 1x100
    alert_rule_test:
      - {alertname: FarstackBatchesRejected, eval_time: 25m}
      - alertname: FarstackBatchesRejected
        eval_time: 35m
        exp_alerts:
          - exp_labels:
              severity: warning
              job: farstack
              instance: bad
              outcome: refused
            exp_annotations:
              summary: Batches keep being refused at the collector bad.
              runbook: alerts.md#farstackbatchesrejected
      - {alertname: FarstackBatchesRejected, eval_time: 60m}

  - interval: 1m
    input_series:
      - series: farstack_agent_refusals_total{job="farstack",instance="bad"}
        values: 0+2x39 80x60
      - series: farstack_agent_refusals_total{job="farstack",instance="good"}
        values: 0 3x100
    alert_rule_test:
      - {alertname: FarstackAgentsRefused, eval_time: 25m}
      - alertname: FarstackAgentsRefused
        eval_time: 35m
        exp_alerts:
          - exp_labels:
              severity: warning
              job: farstack
              instance: bad
            exp_annotations:
              summary: The collector bad keeps refusing an agent's token or certificate.
              runbook: alerts.md#farstackagentsrefused
      - {alertname: FarstackAgentsRefused, eval_time: 60m}

  - interval: 1m
    input_series:
      - series: farstack_agents_connected{job="farstack",instance="bad"}
        values: 0x39 5x60
      - series: farstack_agents_connected{job="farstack",instance="good"}
        values: 5x9 0x90
    alert_rule_test:
      - {alertname: FarstackNoAgents, eval_time: 20m}
      - alertname: FarstackNoAgents
        eval_time: 30m
        exp_alerts:
          - exp_labels:
              severity: warning
              job: farstack
            exp_annotations:
              summary: No agent is connected to any collector of the job farstack.
              runbook: alerts.md#farstacknoagents
      - {alertname: FarstackNoAgents, eval_time: 45m}
