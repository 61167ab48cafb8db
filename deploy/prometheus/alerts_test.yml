# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a server that stays down fires
    interval: 1m
    input_series:
      - series: 'up{job="forebay", instance="a:4710"}'
        values: "1 0x5"
    alert_rule_test:
      - eval_time: 2m
        alertname: ForebayDown
        exp_alerts: []
      - eval_time: 4m
        alertname: ForebayDown
        exp_alerts:
          - exp_labels: {severity: critical, job: forebay, instance: "a:4710"}
            exp_annotations:
              summary: "a:4710 does not answer scrapes"

  - name: it fires when no server is found
    interval: 1m
    input_series:
      - series: 'up{job="forebay", instance="a:4710"}'
        values: "1 1 1 stale"
    alert_rule_test:
      - eval_time: 2m
        alertname: ForebayHasNoServers
        exp_alerts: []
      - eval_time: 6m
        alertname: ForebayHasNoServers
        exp_alerts:
          - exp_labels: {severity: critical, job: forebay}
            exp_annotations:
              summary: Prometheus finds no Forebay server to scrape

  - name: new losses fire and old ones do not
    interval: 1m
    input_series:
      - series: 'forebay_subscription_lost_total{subscription="billing"}'
        values: "5x10 9x20"
    alert_rule_test:
      - eval_time: 9m
        alertname: ForebayEventsLost
        exp_alerts: []
      - eval_time: 12m
        alertname: ForebayEventsLost
        exp_alerts:
          - exp_labels: {severity: critical, subscription: billing}
            exp_annotations:
              summary: "billing has lost events; forebay doctor says why"
      - eval_time: 25m
        alertname: ForebayEventsLost
        exp_alerts: []

  - name: a near forecast fires and one of never does not
    interval: 1m
    input_series:
      - series: 'forebay_subscription_seconds_until_loss{subscription="billing"}'
        values: "1800-60x10"
      - series: 'forebay_subscription_seconds_until_loss{subscription="search"}'
        values: "Inf Inf Inf Inf Inf Inf Inf"
    alert_rule_test:
      - eval_time: 2m
        alertname: ForebayLossWithinTheHour
        exp_alerts: []
      - eval_time: 6m
        alertname: ForebayLossWithinTheHour
        exp_alerts:
          - exp_labels: {severity: warning, subscription: billing}
            exp_annotations:
              summary: "billing loses its first event in 24m 0s"

  - name: a critical finding fires at once, a warning after five minutes, and info or a symptom never
    interval: 1m
    input_series:
      - series: 'forebay_finding{code="loss-imminent", severity="critical", subject="billing"}'
        values: "1x10"
      - series: 'forebay_finding{code="events-lost", severity="critical", subject="billing"}'
        values: "1x10"
      - series: 'forebay_finding{code="stalled", severity="warning", subject="billing"}'
        values: "1x10"
      - series: 'forebay_finding_is_symptom{code="stalled", severity="warning", subject="billing"}'
        values: "0x10"
      - series: 'forebay_finding{code="backlog-growing", severity="warning", subject="billing"}'
        values: "1x10"
      - series: 'forebay_finding_is_symptom{code="backlog-growing", severity="warning", subject="billing"}'
        values: "1x10"
      - series: 'forebay_finding{code="idle-consumers", severity="info", subject="billing"}'
        values: "1x10"
    alert_rule_test:
      - eval_time: 0m
        alertname: ForebayCriticalFinding
        exp_alerts:
          - exp_labels: {severity: critical, code: loss-imminent, subject: billing}
            exp_annotations:
              summary: "loss-imminent on billing; forebay doctor gives the cause and the fix"
      - eval_time: 3m
        alertname: ForebayWarningFinding
        exp_alerts: []
      - eval_time: 6m
        alertname: ForebayWarningFinding
        exp_alerts:
          - exp_labels: {severity: warning, code: stalled, subject: billing}
            exp_annotations:
              summary: "stalled on billing; forebay doctor gives the cause and the fix"

  - name: half the tries failing fires and a few do not
    interval: 1m
    input_series:
      - series: 'forebay_subscription_tries_total{subscription="billing"}'
        values: "0+100x20"
      - series: 'forebay_subscription_failed_tries_total{subscription="billing"}'
        values: "0+50x20"
      - series: 'forebay_subscription_tries_total{subscription="search"}'
        values: "0+100x20"
      - series: 'forebay_subscription_failed_tries_total{subscription="search"}'
        values: "0+2x20"
    alert_rule_test:
      - eval_time: 15m
        alertname: ForebayDeliveriesFailing
        exp_alerts:
          - exp_labels: {severity: warning, subscription: billing}
            exp_annotations:
              summary: "50% of the tries of billing fail"

  - name: a forgotten pause fires
    interval: 1m
    input_series:
      - series: 'forebay_subscription_state{subscription="billing", state="paused"}'
        values: "1x70"
      - series: 'forebay_subscription_state{subscription="search", state="active"}'
        values: "1x70"
    alert_rule_test:
      - eval_time: 30m
        alertname: ForebayLeftPausedOrOrphaned
        exp_alerts: []
      - eval_time: 65m
        alertname: ForebayLeftPausedOrOrphaned
        exp_alerts:
          - exp_labels: {severity: warning, subscription: billing, state: paused}
            exp_annotations:
              summary: "billing has been paused for an hour"
