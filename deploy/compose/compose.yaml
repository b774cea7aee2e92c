# A guarded sample service with its dashboard:  docker compose -f deploy/compose/compose.yaml up --build
# Every port is published on 127.0.0.1 only. The backend and Redis publish none.
name: idemgw

x-locked-down: &locked-down
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped

x-gateway: &gateway
  <<: *locked-down
  build: ../..
  environment:
    IDEMGW_CONFIG: /etc/idemgw/idemgw.yaml
    IDEMGW_ADMIN_TOKEN: ${IDEMGW_ADMIN_TOKEN:-} # set it to switch on the console
  volumes:
    - ./gateway:/etc/idemgw:ro # mount the folder, not the file, so that the gateway sees edits
    - uploads:/tmp # large request bodies wait here, on disk
  stop_grace_period: 45s # keep it above the time to drain, which is the longest `timeout` plus 10s
  depends_on:
    redis: {condition: service_healthy}
    backend: {condition: service_started}

x-sample: &sample
  <<: *locked-down
  image: python:3.11-slim
  user: "65532:65532"
  volumes: ["./sample:/sample:ro"]

services:
  gateway-a:
    <<: *gateway
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]

  gateway-b:
    <<: *gateway
    ports: ["127.0.0.1:8090:8080", "127.0.0.1:8091:8081"]

  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory, 256mb, --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  backend:
    <<: *sample
    command: [python, -u, /sample/backend.py, "0.0.0.0:3000"]

  traffic:
    <<: *sample
    command: [python, -u, /sample/traffic.py, "gateway-a:8080", "gateway-b:8080"]
    depends_on:
      gateway-a: {condition: service_healthy}
      gateway-b: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # anyone may view, nobody may edit
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/idemgw.json
    volumes:
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana:/etc/grafana/dashboards:ro
    restart: unless-stopped

volumes:
  uploads:
  redis:
  prometheus:
