# The sample of compose.yaml, on PostgreSQL:  docker compose -f deploy/compose/postgres.yaml up --build
# Every port is published on 127.0.0.1 only. The backend and PostgreSQL publish none.
name: idemgw-postgres

x-gateway: &gateway
  build: ../..
  environment:
    IDEMGW_CONFIG: /etc/idemgw/idemgw.yaml
    IDEMGW_ADMIN_TOKEN: ${IDEMGW_ADMIN_TOKEN:-} # set it to switch on the console
    IDEMGW_STORE: postgresql://idemgw@postgres:5432/idemgw # wins over `store` in the file
    IDEMGW_STORE_PASSWORD: &password ${POSTGRES_PASSWORD:-only-for-the-sample}
  volumes: ["./gateway:/etc/idemgw:ro", "uploads:/tmp"]
  stop_grace_period: 45s # keep it above the time to drain, which is the longest `timeout` plus 10s
  depends_on:
    postgres: {condition: service_healthy}
    backend: {condition: service_started}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped

services:
  gateway-a:
    <<: *gateway
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]

  gateway-b:
    <<: *gateway
    ports: ["127.0.0.1:8090:8080", "127.0.0.1:8091:8081"]

  postgres:
    image: postgres:18-alpine
    environment:
      POSTGRES_USER: idemgw
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      # Over TCP, because the server that sets the database up listens only on a Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=idemgw]
      interval: 2s
      retries: 30
    restart: unless-stopped

  backend:
    extends: {file: compose.yaml, service: backend}

  traffic:
    extends: {file: compose.yaml, service: traffic}

  prometheus:
    extends: {file: compose.yaml, service: prometheus}

  grafana:
    extends: {file: compose.yaml, service: grafana}

volumes:
  uploads:
  postgres:
  prometheus:
