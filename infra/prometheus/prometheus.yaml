global:
  scrape_interval: 30s
  evaluation_interval: 1m

rule_files:
  - alerts.yaml

scrape_configs:
  # The rule TaxastreamDown looks for this name.
  - job_name: taxastream
    authorization:
      credentials_file: /run/secrets/taxastream-token
    static_configs:
      - targets: ["serve:9464"]
