# Holds even if the app listens on every interface. `kubectl port-forward` is not subject to it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: app
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: app}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}]
    - ports: [{port: 8081}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring} # where Prometheus runs
