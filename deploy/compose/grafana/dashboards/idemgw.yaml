apiVersion: 1
providers:
  - name: idemgw
    type: file
    options: {path: /etc/grafana/dashboards}
