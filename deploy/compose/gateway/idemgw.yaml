# Both gateways read this file, and reload it when it changes.
upstream: http://backend:3000
store: redis://redis:6379
namespace: sample

routes:
  # The gateway can ask the backend about a refund, so a lost response settles by itself.
  - match: POST /refunds
    name: refunds
    note: [$.amount]
    reconcile:
      since: $.created_at
      ask: GET /refunds?record={record}
      found: $.data[*]
      same: {$.record: "{record}"}

  # Here a lost response waits for a person.
  - match: POST /payments
    name: payments
    note: [$.amount]

  # A key is optional while clients are being moved over.
  - {match: POST /orders, name: orders, required: false}

  # Not enforced yet: this only reports what would happen.
  - {match: POST /invoices, name: invoices, mode: shadow}
