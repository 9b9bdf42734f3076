apiVersion: 1
providers:
  - {name: kvmesh, type: file, options: {path: /etc/grafana/dashboards}}
