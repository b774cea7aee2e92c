upstream: http://127.0.0.1:3000
namespace: app # services that share a store need different namespaces

defaults:
  # If you raise this, raise `left` and `terminationGracePeriodSeconds` in deployment.yaml by the same amount.
  timeout: 30s

routes:
  - POST /payments
  - POST /orders/{order}/refunds
