global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [/etc/prometheus/alerts.yml]

scrape_configs:
  # The alerts need one job for each guarded service, with "idemgw" in its name.
  - job_name: idemgw
    static_configs:
      - targets: ["gateway-a:8081", "gateway-b:8081"]
