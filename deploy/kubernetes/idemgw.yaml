upstream: http://127.0.0.1:3000
namespace: app # one for each service that shares the store

defaults:
  timeout: 30s # if you raise it, raise the two limits in deployment.yaml by as much

routes:
  - POST /payments
  - POST /orders/{order}/refunds
