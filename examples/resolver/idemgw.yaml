# A service that does not support idempotency keys, but stores the client's own reference with each refund.
upstream: ${SHOP_URL:-http://127.0.0.1:3000}
caller: {header: X-Tenant-Id}

routes:
  - match: POST /refunds
    note: [$.reference]
    reconcile:
      ask: POST ${RESOLVER_URL:-http://127.0.0.1:9000}/refunds
      headers: {Authorization: "Bearer ${RESOLVER_TOKEN}"}
      body: {tenant: "{caller}", reference: "{reference}"}
      found: $.data[*]
      same: {$.tenant: "{caller}", $.reference: "{reference}"}
      since: $.created_at
      # Build the same response that the service would have sent.
      status: 201
      answer: {refund: {id: "{item.id}", reference: "{reference}", amount: "{item.amount}"}}
      answer_headers: {Location: "/refunds/{item.id}"}
