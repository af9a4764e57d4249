{{- define "muster.selector" -}}
app.kubernetes.io/name: muster
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "muster.labels" -}}
{{ include "muster.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "muster.tokensSecret" -}}
{{ .Values.tokensSecret | default (printf "%s-tokens" .Release.Name) }}
{{- end }}

{{- define "muster.scheme" -}}
{{ ternary "https" "http" .Values.tls.admin }}
{{- end }}

{{/* JSON's scalars and lists are TOML's too, and toToml would write 100 as 100.0. */}}
{{- define "muster.toml" -}}
{{- range $key, $value := . }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{/* All of muster.toml but the tenants. */}}
{{- define "muster.settings" -}}
{{- $ports := .Values.ports }}
{{- $ours := dict
  "listen" (printf "%s:%d" ($ports.standing | empty | ternary "127.0.0.1" .Values.listenHost) (int ($ports.standing | default 29500)))
  "job_address" .Values.listenHost
  "admin" (printf "%s:%d" .Values.listenHost (int $ports.admin))
  "job_ports" (printf "%d-%d" (int $ports.firstJob) (int $ports.lastJob))
  "operator_token_file" "operator.token"
  "metrics_token_file" "metrics.token"
  "admin_tls" .Values.tls.admin
}}
{{- if .Values.tls.secret }}
  {{- $ours = merge $ours (dict "tls_cert" "tls.crt" "tls_key" "tls.key") }}
{{- else if .Values.tls.admin }}
  {{- fail "tls.admin needs tls.secret" }}
{{- end }}
{{- if .Values.etcd.urls }}
  {{- $_ := set $ours "etcd" .Values.etcd.urls }}
  {{- if and .Values.tls.admin (not .Values.settings.pool_ca) }}
    {{- $_ := set $ours "pool_ca" "ca.crt" }}
  {{- end }}
{{- else if gt (int .Values.replicas) 1 }}
  {{- fail "more than one replica needs etcd.urls, or the nodes of one job would meet at different servers" }}
{{- end }}
{{- range $key := concat (keys $ours) (list "advertise" "etcd") }}
  {{- if hasKey $.Values.settings $key }}
    {{- fail (printf "settings.%s is the chart's to set; see values.yaml" $key) }}
  {{- end }}
{{- end }}
{{- include "muster.toml" $ours }}
{{- include "muster.toml" .Values.settings }}
{{- end }}
