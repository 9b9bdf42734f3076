apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvmesh-router
spec:
  # One controller owns the state directory.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/part-of: kvmesh, app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/part-of: kvmesh, app.kubernetes.io/component: router}
    spec:
      automountServiceAccountToken: false
      # Or the Service `kvmesh` would set KVMESH_PORT to a URL.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 70
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: router
          image: kvmesh
          command: [kvmesh, router, --host, 0.0.0.0]
          envFrom: [{secretRef: {name: kvmesh}}]
          env:
            - {name: KVMESH_REDIS, value: "redis://:$(REDIS_PASSWORD)@kvmesh-redis:6379"}
            - {name: KVMESH_CONFIG, value: /etc/kvmesh/kvmesh.toml}
            - {name: KVMESH_STATE_DIR, value: /var/lib/kvmesh/state}
          ports: [{name: http, containerPort: 8000}]
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          lifecycle:
            # It refuses new requests from SIGTERM on, so the Service must have dropped it by then.
            preStop: {exec: {command: [sleep, "5"]}}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: state, mountPath: /var/lib/kvmesh}
            - {name: config, mountPath: /etc/kvmesh, readOnly: true}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: kvmesh-state}}
        - {name: config, configMap: {name: kvmesh-config}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvmesh-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvmesh
spec:
  selector: {app.kubernetes.io/part-of: kvmesh, app.kubernetes.io/component: router}
  ports: [{name: http, port: 8000, targetPort: http}]
