apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "muster.fullname" . }}
  labels: {{- include "muster.labels" . | nindent 4 }}
data:
  muster.toml: |
    {{- include "muster.file" . | nindent 4 }}
