# Alert rules for Forebay. The server has already waited out noise before it raises a finding, so the rules on
# findings fire at once. ForebayDown expects the scrape job to be named "forebay".
# Subscriptions with monitored = false are in none of the series that these rules read.
groups:
  - name: forebay
    rules:
      - alert: ForebayDown
        expr: up{job="forebay"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      # Discovery drops a server that has gone, which ForebayDown then never sees.
      - alert: ForebayHasNoServers
        expr: absent(up{job="forebay"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Prometheus finds no Forebay server to scrape

      - alert: ForebayEventsLost
        expr: increase(forebay_subscription_lost_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.subscription }} has lost events; forebay doctor says why"

      - alert: ForebayLossWithinTheHour
        expr: forebay_subscription_seconds_until_loss > 0 < 3600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.subscription }} loses its first event in {{ $value | humanizeDuration }}"

      # ForebayEventsLost stands in for the events-lost finding.
      - alert: ForebayCriticalFinding
        expr: forebay_finding{severity="critical", code!="events-lost"} == 1
        annotations:
          summary: "{{ $labels.code }} on {{ $labels.subject }}; forebay doctor gives the cause and the fix"

      # A breaker that closes again within minutes needs nobody, and a symptom is told of with its cause.
      - alert: ForebayWarningFinding
        expr: forebay_finding{severity="warning"} == 1 unless forebay_finding_is_symptom == 1
        for: 5m
        annotations:
          summary: "{{ $labels.code }} on {{ $labels.subject }}; forebay doctor gives the cause and the fix"

      - alert: ForebayDeliveriesFailing
        expr: rate(forebay_subscription_failed_tries_total[5m]) / rate(forebay_subscription_tries_total[5m]) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the tries of {{ $labels.subscription }} fail"

      - alert: ForebayLeftPausedOrOrphaned
        expr: forebay_subscription_state{state=~"paused|orphaned"} == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.subscription }} has been {{ $labels.state }} for an hour"
