# Scrapes every server of deploy/kubernetes/forebay.yaml, since each shows only the subscriptions that it owns.
# Elsewhere, list the servers under static_configs.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: forebay
    authorization:
      credentials_file: /etc/prometheus/forebay/prometheus-token
    dns_sd_configs:
      - names: [forebay-pods.default.svc.cluster.local]
        type: A
        port: 4710
