apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kvmesh
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0", object-store-memory: "100000000"}
    template:
      metadata:
        labels: {app.kubernetes.io/part-of: kvmesh}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: {runAsNonRoot: true, runAsUser: 10001}
        containers:
          - name: ray-head
            image: kvmesh
            envFrom: [{configMapRef: {name: kvmesh-ray}}]
            env:
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: kvmesh, key: RAY_AUTH_TOKEN}}
            ports: [{name: gcs-server, containerPort: 6379}]
            # KubeRay's own probes ask Ray's dashboard, which the image does not have.
            readinessProbe: {tcpSocket: {port: 6379}}
            livenessProbe: {tcpSocket: {port: 6379}, initialDelaySeconds: 60}
            resources:
              limits: {cpu: "1", memory: 2Gi}
            volumeMounts:
              - name: bootstrap
                mountPath: /var/lib/kvmesh/ray_bootstrap_config.yaml
                subPath: ray_bootstrap_config.yaml
        volumes: [{name: bootstrap, configMap: {name: kvmesh-ray-bootstrap}}]
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 1
      maxReplicas: 64
      rayStartParams: {node-manager-port: "6381", object-store-memory: "100000000"}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: kvmesh}
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          terminationGracePeriodSeconds: 45
          securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
          containers:
            - name: ray-worker
              image: kvmesh-vllm
              envFrom: [{configMapRef: {name: kvmesh-ray}}]
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom: {secretKeyRef: {name: kvmesh, key: RAY_AUTH_TOKEN}}
              readinessProbe: {tcpSocket: {port: 6381}}
              livenessProbe: {tcpSocket: {port: 6381}, initialDelaySeconds: 60}
              lifecycle:
                preStop: {exec: {command: [kvmesh, node, --drain]}}
              resources:
                # A replica sizes its host tier from the memory.
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: 1}
              volumeMounts: [{name: models, mountPath: /var/cache/huggingface}]
          volumes: [{name: models, emptyDir: {}}]
