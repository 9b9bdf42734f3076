# What both ways of running have. The Secret `kvmesh` comes from deploy/make-secrets.sh.
resources: [redis.yaml, router.yaml, network-policy.yaml]
configMapGenerator:
  - name: kvmesh-config
    files: [kvmesh.toml]
