apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvmesh-router
spec:
  template:
    spec:
      containers:
        - name: router
          command: [kvmesh, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --host, 0.0.0.0]
          env:
            - {name: KVMESH_RAY, value: "kvmesh-head-svc:6379"}
            - {name: KVMESH_REPLICAS, value: "2"}
            - {name: RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL, value: minor}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 256Mi}}]
