# docker compose up --scale worker=8, then open http://127.0.0.1:3000
name: eigenstream

x-eigenstream: &eigenstream
  image: eigenstream:cpu
  pull_policy: never
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-access: &access
  EIGENSTREAM_TOKEN_FILE: /etc/eigenstream/token
  # These containers share one host and one private network.
  EIGENSTREAM_PLAINTEXT: "1"

services:
  # Builds the image, and makes a random token the first time.
  token:
    <<: *eigenstream
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command:
      - sh
      - -c
      - >-
        umask 077; test -s /etc/eigenstream/token ||
        python -c 'import secrets; print(secrets.token_urlsafe(32))' > /etc/eigenstream/token
    healthcheck:
      disable: true
    volumes: ["token:/etc/eigenstream"]

  server: &server
    <<: *eigenstream
    command: [eigenstream, serve, --listen, "0.0.0.0:7750", --metrics, "0.0.0.0:7751", --state, /var/lib/eigenstream]
    environment: *access
    depends_on:
      token:
        condition: service_completed_successfully
    ports: ["127.0.0.1:7750:7750"]
    volumes: ["token:/etc/eigenstream:ro", "state:/var/lib/eigenstream"]
    stop_grace_period: 1m
    restart: unless-stopped

  server-1:
    <<: *server
    ports: ["127.0.0.1:7760:7750"]
    volumes: ["token:/etc/eigenstream:ro", "state-1:/var/lib/eigenstream"]

  # Each worker spreads its streams over the two servers.
  worker:
    <<: *eigenstream
    command: [eigenstream, demo, --server, &servers "server:7750,server-1:7750"]
    environment:
      <<: *access
      EIGENSTREAM_SERVER: *servers
      OMP_NUM_THREADS: "1"
    depends_on:
      server:
        condition: service_healthy
      server-1:
        condition: service_healthy
    volumes: ["token:/etc/eigenstream:ro"]
    deploy:
      replicas: 2
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["../deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    # Anyone who reaches the port may look, and there is no administrator to have a password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/cluster.json
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ../deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped

volumes:
  token:
  state:
  state-1:
  prometheus:
