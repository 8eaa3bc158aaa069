global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

# Workers report through their pushes, so the server is the only target.
scrape_configs:
  - job_name: eigenstream
    static_configs:
      - targets: ["server:7751"]
