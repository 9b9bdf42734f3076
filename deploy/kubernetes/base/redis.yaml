# It holds only hints, so it needs no volume.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvmesh-redis
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/part-of: kvmesh, app.kubernetes.io/component: redis}
  template:
    metadata:
      labels: {app.kubernetes.io/part-of: kvmesh, app.kubernetes.io/component: redis}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999}
      containers:
        - name: redis
          image: redis:7.4-alpine
          # On standard input, so that the password is in no command line.
          command:
            - sh
            - -c
            - |
              exec redis-server - <<END
              requirepass $REDISCLI_AUTH
              save ""
              END
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: kvmesh, key: REDIS_PASSWORD}}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli ping | grep -q PONG"]}
          livenessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: "1", memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvmesh-redis
spec:
  selector: {app.kubernetes.io/part-of: kvmesh, app.kubernetes.io/component: redis}
  ports: [{port: 6379}]
