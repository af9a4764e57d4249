# Leave this out if Grafana has a Prometheus already. The dashboards let you pick any.
apiVersion: 1
datasources:
  - name: Muster
    uid: muster-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      # The scrape interval, from which Grafana derives the windows of rates.
      timeInterval: 5s
