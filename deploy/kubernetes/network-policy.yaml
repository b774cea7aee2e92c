# Other pods can reach only the gateway, even if the app listens on every interface.
# This does not restrict `kubectl port-forward`.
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
