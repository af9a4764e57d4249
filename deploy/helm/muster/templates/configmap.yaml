apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "muster.labels" . | nindent 4 }}
data:
  muster.toml: |
    {{- include "muster.settings" . | trim | nindent 4 }}
    {{- range $name, $tenant := .Values.tenants }}

    [tenants.{{ toJson $name }}]
    {{- $table := merge (dict) $tenant (dict "token_file" (printf "%s.token" $name)) }}
    {{- include "muster.toml" $table | trim | nindent 4 }}
    {{- end }}
