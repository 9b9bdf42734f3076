# sh deploy/make-secrets.sh && docker compose up --wait
# docs/deploy.md has the settings, and the profiles `gpu` and `monitoring`.
name: kvmesh

x-ray-environment: &ray-environment
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run sh deploy/make-secrets.sh}
  # The two images' Pythons may differ in their patch release.
  RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL: minor

x-kvmesh: &kvmesh
  # With no `image`, each service tags its own, so that their builds do not race for one name.
  build: .
  restart: unless-stopped
  environment: *ray-environment

x-healthcheck: &healthcheck
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 1m

x-worker: &worker
  <<: *kvmesh
  command: [kvmesh, node, --ray, "ray-head:6380", --, --node-manager-port, "6381"]
  # NIXL reads another container's memory directly only if they share these namespaces. Otherwise
  # it uses TCP. The capability makes older seccomp profiles allow that call. RDMA locks memory.
  ipc: service:namespaces
  pid: service:namespaces
  cap_add: [SYS_PTRACE]
  ulimits:
    memlock: -1
  # A replica sizes its tiers from this.
  mem_limit: ${WORKER_MEMORY:-8g}
  volumes: ["models:/var/cache/huggingface"]
  stop_grace_period: 45s
  depends_on:
    namespaces: {condition: service_started}
    ray-head: {condition: service_healthy}
  healthcheck:
    <<: *healthcheck
    test: [CMD, bash, -c, "</dev/tcp/$$HOSTNAME/6381"]

services:
  redis:
    image: redis:7.4-alpine
    restart: unless-stopped
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run sh deploy/make-secrets.sh}
    # On standard input, so that the password is in no command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        requirepass $$REDISCLI_AUTH
        save ""
        END
    healthcheck:
      <<: *healthcheck
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]

  ray-head:
    <<: *kvmesh
    command:
      [kvmesh, node, --head, --host, auto, --ray-port, "6380", --, --num-cpus, "0", --num-gpus, "0"]
    init: true
    shm_size: 256m
    healthcheck:
      <<: *healthcheck
      test: [CMD, bash, -c, "</dev/tcp/$$HOSTNAME/6380"]

  # It only owns the namespaces that the workers share, so that any of them can restart alone.
  namespaces:
    <<: *kvmesh
    command: [sleep, infinity]
    environment: {}
    init: true
    ipc: shareable
    shm_size: 8g
    network_mode: none

  worker:
    <<: *worker
    # Ray reads this, and each replica would otherwise start a thread for every core of the host.
    cpus: ${WORKER_CPUS:-2}
    deploy:
      replicas: ${CPU_WORKERS:-2}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      args:
        BASE: vllm/vllm-openai:v0.36.0
    mem_limit: ${WORKER_MEMORY:-64g}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  router:
    <<: *kvmesh
    command: [kvmesh, serve, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --host, 0.0.0.0]
    init: true
    shm_size: 256m
    environment:
      <<: *ray-environment
      KVMESH_RAY: ray-head:6380
      KVMESH_REDIS: redis://:${REDIS_PASSWORD}@redis:6379
      KVMESH_REPLICAS: ${REPLICAS:-2}
      KVMESH_GPU_SHARE: ${GPU_SHARE:-}
      KVMESH_CONFIG: /run/kvmesh.toml
      KVMESH_STATE_DIR: /var/lib/kvmesh/state
      KVMESH_API_KEY: ${KVMESH_API_KEY:?run sh deploy/make-secrets.sh}
      KVMESH_ADMIN_KEY: ${KVMESH_ADMIN_KEY:?run sh deploy/make-secrets.sh}
      KVMESH_CLUSTER_SECRET: ${KVMESH_CLUSTER_SECRET:?run sh deploy/make-secrets.sh}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - state:/var/lib/kvmesh
      - ${CONFIG:-./deploy/kubernetes/base/kvmesh.toml}:/run/kvmesh.toml:ro
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    stop_grace_period: 60s
    depends_on:
      redis: {condition: service_healthy}
      worker: {condition: service_healthy, required: false}
      gpu-worker: {condition: service_healthy, required: false}
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -qO, /dev/null, -T, "3", -t, "1", "http://127.0.0.1:8000/health"]
      # The model may have to be downloaded.
      start_period: 30m

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    secrets: [admin_key]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    secrets: [grafana_password]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:3000/api/health"]

secrets:
  admin_key: {environment: KVMESH_ADMIN_KEY}
  grafana_password: {environment: GRAFANA_PASSWORD}

volumes:
  state:
  models:
  metrics:
