# docs/operating/runbook.md has an entry for each alert, under its name.

groups:
  - name: muster
    rules:
      - alert: MusterServerDown
        expr: up{job="muster"} == 0 or absent(up{job="muster"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: '{{ or $labels.instance "Muster" }} cannot be scraped'

      - alert: MusterJobStuck
        # The second half is for a scrape with no token, which sees no job's name.
        expr: |
          muster_job_stuck == 1
          or (muster_jobs_stuck > 0 unless on (instance) muster_job_stuck == 1)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ with $labels.job_name }}The job {{ . }}{{ with $labels.launch_id }}@{{ . }}{{ end }}
            of {{ $labels.tenant }}{{ else }}A job{{ end }} is stuck on {{ $labels.instance }}

      - alert: MusterListenOverflow
        expr: increase(muster_listen_overflows_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: An accept queue overflowed on {{ $labels.instance }}

      - alert: MusterDescriptorsLow
        # A storm can reach the limit and leave between two scrapes, so refusals count too.
        expr: |
          muster_connections / muster_connections_limit > 0.8
          or sum without (reason) (increase(muster_refusals_total{reason="descriptors"}[10m])) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is at or near its open-file limit"

      - alert: MusterQuotaNearlyUsed
        # In a pool, jobs_max alone counts over all servers.
        expr: |
          muster_tenant_usage / (muster_tenant_quota > 0) > 0.9
          or sum without (instance, pod) (
            muster_tenant_usage{resource="jobs"} / (muster_tenant_quota > 0) and on (instance) muster_pool_etcd_up
          ) > 0.9
          or label_replace(muster_memory_bytes / muster_memory_limit_bytes, "resource", "memory_max", "", "") > 0.8
          or increase(muster_refusals_total{reason=~"quota|memory"}[10m]) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ if $labels.reason }}Connections were refused for {{ $labels.reason }}
            {{- else }}{{ or $labels.tenant "The server" }} has used {{ $value | humanizePercentage }}
            of its {{ $labels.resource }} limit{{ end }} on {{ or $labels.instance "the pool" }}

      - alert: MusterReactorSaturated
        # A reactor that does not answer reports no CPU time.
        expr: rate(muster_reactor_cpu_seconds_total[2m]) > 0.9 or muster_reactor_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Reactor {{ $labels.reactor }} of {{ $labels.instance }} is saturated or silent

      - alert: MusterEtcdUnreachable
        expr: muster_pool_etcd_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot write to etcd, and takes no new jobs"

      - alert: MusterJobsUnprotected
        # Not muster_job_protected, which is also 0 for jobs that nothing could protect.
        expr: muster_jobs_unprotected > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} of the relayed jobs on {{ $labels.instance }} would be lost with it"

      - alert: MusterRecoveryFailed
        # A server reads its journals before it is first scraped, so the count need never be seen to rise.
        expr: |
          increase(muster_recovery_failures_total[15m]) > 0
          or (muster_recovery_failures_total > 0 and time() - process_start_time_seconds < 15 * 60)
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} lost a job whose journal it could not use"
