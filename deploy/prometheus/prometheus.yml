global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: kvmesh
    authorization:
      credentials_file: /run/secrets/admin_key
    static_configs:
      - targets: ["router:8000"]
