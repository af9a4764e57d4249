# The job API. It has no standing port, which in a pool would deal one job's ranks to several servers.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "muster.fullname" . }}
  labels: {{- include "muster.labels" . | nindent 4 }}
spec:
  selector: {{- include "muster.selector" . | nindent 4 }}
  # While a lone server drains, its running jobs still come here for late nodes and restarts.
  publishNotReadyAddresses: {{ le (int .Values.replicas) 1 }}
  ports:
    - {name: admin, port: {{ int .Values.ports.admin }}, targetPort: admin}
---
# A name for each server, draining or not: for standing jobs, and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "muster.fullname" . }}-pods
  labels:
    {{- include "muster.labels" . | nindent 4 }}
    app.kubernetes.io/component: pods
spec:
  clusterIP: None
  selector: {{- include "muster.selector" . | nindent 4 }}
  publishNotReadyAddresses: true
  ports:
    {{- with .Values.ports.standing }}
    - {name: standing, port: {{ int . }}, targetPort: standing}
    {{- end }}
    - {name: admin, port: {{ int .Values.ports.admin }}, targetPort: admin}
