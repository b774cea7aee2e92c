# ../kubernetes with a PostgreSQL of its own. It needs the CloudNativePG operator, 1.28 or later. See docs/postgres.md.
# Create the Secret `idemgw` yourself, with the key `admin-token`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../kubernetes
  - database.yaml

patches:
  - path: sidecar.yaml
