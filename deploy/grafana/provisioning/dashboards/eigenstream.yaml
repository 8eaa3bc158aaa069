apiVersion: 1
providers:
  - name: eigenstream
    type: file
    options:
      path: /etc/grafana/dashboards
