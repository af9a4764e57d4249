{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "muster.fullname" . }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "muster.selector" . | nindent 6 }}
      app.kubernetes.io/component: pods
  endpoints:
    - port: admin
      scheme: {{ include "muster.scheme" . }}
      interval: 5s
      authorization:
        credentials: {name: {{ include "muster.tokensSecret" . }}, key: metrics.token}
      {{- if .Values.tls.admin }}
      tlsConfig:
        serverName: {{ include "muster.fullname" . }}.{{ .Release.Namespace }}.svc
        ca:
          secret: {name: {{ .Values.tls.secret }}, key: ca.crt}
      {{- end }}
      relabelings:
        # The alerts know the servers by this name.
        - {action: replace, targetLabel: job, replacement: muster}
        - action: replace
          targetLabel: instance
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
          separator: /
{{- end }}
{{- with .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "muster.fullname" $ }}
  labels:
    {{- include "muster.labels" $ | nindent 4 }}
    {{- with $.Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec: {{- nindent 2 . }}
{{- end }}
