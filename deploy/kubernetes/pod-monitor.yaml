apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: app-idemgw # the job is NAMESPACE/NAME, and the alerts look for "idemgw" in it
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: app}
  podMetricsEndpoints:
    - {port: admin, path: /metrics, interval: 15s}
