apiVersion: postgresql.cnpg.io/v1
kind: Cluster
metadata:
  name: idemgw-db
spec:
  instances: 3
  storage: {size: 10Gi}
  postgresql:
    synchronous:
      # A write waits for one of the two standbys, so the other may be down.
      method: any
      number: 1
      dataDurability: required
      # Promote a standby only if it is sure to have every confirmed write.
      failoverQuorum: true
