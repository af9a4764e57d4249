# A whole configuration for a Prometheus that watches only Muster. Otherwise, add these two entries
# to yours. Paths are relative to this file.

rule_files:
  - muster-alerts.yml

scrape_configs:
  # The alerts know the servers by this name.
  - job_name: muster
    # A job's start is over in seconds.
    scrape_interval: 5s
    # A copy of the server's metrics_token. Without it, no series names a job or a tenant.
    authorization:
      credentials_file: muster.token
    # For a server with admin_tls:
    #scheme: https
    #tls_config: {ca_file: muster-ca.pem}
    static_configs:
      # Every server of a pool, by its admin address.
      - targets: ["127.0.0.1:29501"]
