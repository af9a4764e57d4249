apiVersion: 1
providers:
  - name: muster
    folder: Muster
    type: file
    options:
      path: /var/lib/grafana/dashboards/muster
