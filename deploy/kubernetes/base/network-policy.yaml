# NIXL has no authentication and takes any free port, so only the fleet may reach the fleet.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvmesh-fleet
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: kvmesh}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: kvmesh}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvmesh-clients
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: kvmesh, app.kubernetes.io/component: router}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
