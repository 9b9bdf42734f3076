apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvmesh-worker
spec:
  replicas: 2
  strategy:
    # There may be no spare GPU for a new pod before an old one has gone.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/part-of: kvmesh, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/part-of: kvmesh, app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      # Or the Service `kvmesh` would set KVMESH_PORT to a URL.
      enableServiceLinks: false
      # On SIGTERM, new requests go to other replicas and running ones have 20 s.
      terminationGracePeriodSeconds: 45
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: worker
          image: kvmesh-vllm
          command: [kvmesh, worker, HuggingFaceTB/SmolLM2-135M-Instruct, --engine-port, "8001"]
          env:
            - {name: KVMESH_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: KVMESH_REPLICA_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - name: KVMESH_CLUSTER_SECRET
              valueFrom: {secretKeyRef: {name: kvmesh, key: KVMESH_CLUSTER_SECRET}}
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: kvmesh, key: REDIS_PASSWORD}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: kvmesh, key: HF_TOKEN, optional: true}}
            - {name: KVMESH_REDIS, value: "redis://:$(REDIS_PASSWORD)@kvmesh-redis:6379"}
          ports: [{name: engine, containerPort: 8001}]
          startupProbe:
            # Even /health needs the cluster secret, which httpGet cannot take from a Secret.
            exec: &healthy
              command:
                - python3
                - -c
                - |
                  from os import environ
                  from urllib.request import Request, urlopen
                  key = {"Authorization": "Bearer " + environ["KVMESH_CLUSTER_SECRET"]}
                  urlopen(Request("http://%s:8001/health" % environ["KVMESH_HOST"], None, key))
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            exec: *healthy
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            exec: *healthy
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4"}
            # A replica sizes its host tier from the memory.
            limits: {memory: 64Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /var/cache/huggingface}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
        - {name: models, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvmesh-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/part-of: kvmesh, app.kubernetes.io/component: worker}
