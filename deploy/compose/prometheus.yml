global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [/etc/prometheus/alerts.yml]

scrape_configs:
  # One job for each guarded service, with "idemgw" in its name: the alerts rely on both.
  - job_name: idemgw
    static_configs:
      - targets: ["gateway-a:8081", "gateway-b:8081"]
