# Workers on a KubeRay cluster, placed by `kvmesh serve`. It needs KubeRay's operator.
resources: [../base, ray-cluster.yaml]
patches: [{path: serve.yaml}]
configMapGenerator:
  # Where this file exists, Ray's head asks no cloud's metadata server.
  - name: kvmesh-ray-bootstrap
    literals: ["ray_bootstrap_config.yaml={}"]
    options: {disableNameSuffixHash: true}
  - name: kvmesh-ray
    options: {disableNameSuffixHash: true}
    literals:
      - RAY_AUTH_MODE=token
      - RAY_USAGE_STATS_ENABLED=0
      - "RAY_USAGE_STATS_REPORT_URL=off:"
      - RAY_worker_niceness=0
      - RAY_memory_monitor_refresh_ms=0
      - RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
