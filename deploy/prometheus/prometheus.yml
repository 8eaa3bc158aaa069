global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

# Workers report through their pushes, so the servers are the only targets.
scrape_configs:
  - job_name: eigenstream
    static_configs:
      - targets: ["server:7751", "server-1:7751"]
