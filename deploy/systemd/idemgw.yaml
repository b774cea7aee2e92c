# Goes in /etc/idemgw. Secrets belong in secrets.env beside it.
upstream: http://127.0.0.1:3000
listen: 127.0.0.1:8080
store: sqlite:////var/lib/idemgw/idemgw.db # gateways on several machines need Redis or PostgreSQL

routes:
  - POST /payments
  - POST /orders/{order}/refunds
