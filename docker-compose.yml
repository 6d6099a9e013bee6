# gpufleet on one machine, with that machine as its first host. See docs/deployment.md.
#
#   deploy/make-secrets .env
#   docker compose up --detach --wait
name: gpufleet

x-gpufleet: &gpufleet
  image: gpufleet
  pull_policy: never
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-checks: &checks
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 60s

services:
  postgres:
    <<: *confined
    image: postgres:17
    restart: unless-stopped
    user: postgres
    environment:
      POSTGRES_USER: gpufleet
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?run deploy/make-secrets .env}
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      <<: *checks
      # Over TCP, as the server that makes the database at first listens on a socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=gpufleet]

  inventory:
    <<: [*gpufleet, *confined]
    build: .
    command:
      - inventory
      - --listen=0.0.0.0:7411
      - --tls
      - --tls-name=inventory
      - --tls-name=${GPUFLEET_PUBLIC_NAME:-localhost}
    environment:
      GPUFLEET_DATABASE: postgresql://gpufleet@postgres:5432/gpufleet
      PGPASSWORD: *password
      GPUFLEET_JOIN_TOKEN: &join-token ${GPUFLEET_JOIN_TOKEN:?run deploy/make-secrets .env}
    volumes: ["state:/var/lib/gpufleet"]
    networks: [default, database]
    ports: ["${GPUFLEET_BIND_ADDRESS:-127.0.0.1}:7411:7411"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, python, /opt/gpufleet/healthcheck.py, "127.0.0.1:7411"]

  gateway:
    <<: [*gpufleet, *confined]
    command:
      - gateway
      - --listen=0.0.0.0:7410
      - --tls
      - --server=inventory:7411
      - --allow-host=${GPUFLEET_PUBLIC_NAME:-localhost}
    volumes: ["state:/var/lib/gpufleet:ro"]
    ports: ["${GPUFLEET_BIND_ADDRESS:-127.0.0.1}:7410:7410"]
    depends_on:
      inventory: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, python, /opt/gpufleet/healthcheck.py, "https://127.0.0.1:7410/healthz"]

  # Gets the shim its certificate, and ends.
  join:
    <<: [*gpufleet, *confined]
    restart: "no"
    # The shim's state is root's. The capability lets it read the inventory's ca.crt.
    user: "0:0"
    cap_add: [DAC_READ_SEARCH]
    uts: host
    command: [join, auto, "shim:7412"]
    environment:
      GPUFLEET_STATE_DIR: /var/lib/gpufleet-shim
      GPUFLEET_SERVER: inventory:7411
      GPUFLEET_CA_CERT: /var/lib/gpufleet/keys/ca.crt
      GPUFLEET_TOKEN: *join-token
    volumes: ["shim:/var/lib/gpufleet-shim", "state:/var/lib/gpufleet:ro"]
    depends_on:
      inventory: {condition: service_healthy}

  shim:
    <<: *gpufleet
    # It opens the GPUs and the kernel's log, and sees which process holds which GPU.
    user: "0:0"
    privileged: true
    pid: host
    uts: host
    command:
      - shim
      - --listen=0.0.0.0:7412
      - --tls
      - --root=/host
      - --docker-host=unix:///run/docker.sock
    environment:
      GPUFLEET_STATE_DIR: /var/lib/gpufleet-shim
    volumes:
      - shim:/var/lib/gpufleet-shim
      - /:/host:ro
      - /var/run/docker.sock:/run/docker.sock
    depends_on:
      join: {condition: service_completed_successfully}
    healthcheck:
      <<: *checks
      interval: 30s
      test: [CMD, python, /opt/gpufleet/healthcheck.py, "unix:/var/lib/gpufleet-shim/shim.sock"]

  demo:
    <<: [*gpufleet, *confined]
    profiles: [demo]
    command: [simulate, --hosts=12, "--server=127.0.0.1:7411"]
    # Simulated hosts listen on sockets, which the inventory must find at the same path.
    environment:
      TMPDIR: /var/lib/gpufleet
    volumes: ["state:/var/lib/gpufleet"]
    network_mode: service:inventory
    depends_on:
      inventory: {condition: service_healthy, restart: true}

networks:
  database:
    internal: true

volumes:
  database:
  # The certificate authority and the admin token.
  state:
  # The shim's key, and who holds each GPU.
  shim:
