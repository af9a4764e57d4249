{{/* Takes a name and a length. The digest keeps apart long names that begin alike. */}}
{{- define "muster.shorten" -}}
{{- $name := first . }}
{{- $length := last . }}
{{- if le (len $name) $length }}
  {{- $name }}
{{- else }}
  {{- trunc (sub $length 9 | int) $name | trimAll "-" }}-{{ sha256sum $name | trunc 8 }}
{{- end }}
{{- end }}

{{- define "muster.name" -}}
{{ .Values.nameOverride | default "muster" }}
{{- end }}

{{/* No longer than a release's name can be, which leaves room for every suffix. */}}
{{- define "muster.fullname" -}}
{{- $name := .Release.Name }}
{{- with .Values.nameOverride }}
  {{- $name = contains . $name | ternary $name (printf "%s-%s" $name .) }}
{{- end }}
{{- include "muster.shorten" (list (.Values.fullnameOverride | default $name) 53) }}
{{- end }}

{{/* Kubernetes adds up to 11 characters for its pods' revision label, which can hold 63. */}}
{{- define "muster.statefulSet" -}}
{{ include "muster.shorten" (list (include "muster.fullname" .) 52) }}
{{- end }}

{{- define "muster.selector" -}}
app.kubernetes.io/name: {{ include "muster.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "muster.labels" -}}
{{ include "muster.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Not the servers' selector, or their Services and disruption budget would count a hook's pod. */}}
{{- define "muster.hookSelector" -}}
app.kubernetes.io/name: {{ include "muster.name" .root }}-{{ .hook }}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- end }}

{{- define "muster.tokensSecret" -}}
{{ .Values.tokensSecret | default (printf "%s-tokens" (include "muster.fullname" .)) }}
{{- end }}

{{/* The job API's address for other pods. */}}
{{- define "muster.server" -}}
{{ include "muster.scheme" . }}://{{ include "muster.fullname" . }}.{{ .Release.Namespace }}.svc:{{ int .Values.ports.admin }}
{{- end }}

{{- define "muster.scheme" -}}
{{ ternary "https" "http" .Values.tls.admin }}
{{- end }}

{{/*
The claim that holds the journals, or nothing. `persistence` is absent under `helm upgrade
--reuse-values` of a release that predates it.
*/}}
{{- define "muster.claim" -}}
{{- if (.Values.persistence).enabled }}
  {{- if .Values.etcd.urls }}
    {{- fail "persistence is for a lone server: with etcd.urls, jobs have standbys and no file is written" }}
  {{- end }}
  {{- .Values.persistence.existingClaim | default (printf "%s-state" (include "muster.fullname" .)) }}
{{- end }}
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
{{- $standing := int ($ports.standing | default 29500) }}
{{- /* `musterd --check` binds nothing and takes a blocked io_uring for the host's fault. */}}
{{- if eq $standing (int $ports.admin) }}
  {{- fail (printf "ports.admin is %d, and so is the standing job's port; change it or ports.standing" $standing) }}
{{- end }}
{{- if and (eq (toString .Values.settings.io | trim | lower) "uring") (not .Values.seccompProfile) }}
  {{- fail "settings.io=uring needs seccompProfile, since the runtime's own profile blocks io_uring" }}
{{- end }}
{{- if gt (int $ports.firstJob) (int $ports.lastJob) }}
  {{- fail "ports.firstJob is past ports.lastJob" }}
{{- end }}
{{- $ours := dict
  "listen" (printf "%s:%d" ($ports.standing | empty | ternary "127.0.0.1" .Values.listenHost) $standing)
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
{{- range $key := concat (keys $ours) (list "advertise" "etcd" "standing" "state_dir" "tenants" "operator_token" "metrics_token") }}
  {{- if hasKey $.Values.settings $key }}
    {{- fail (printf "settings.%s is the chart's to set; see values.yaml" $key) }}
  {{- end }}
{{- end }}
{{- include "muster.toml" $ours }}
{{- include "muster.toml" .Values.settings }}
{{- end }}

{{/* All of muster.toml. */}}
{{- define "muster.file" -}}
{{- include "muster.settings" . | trim }}
{{- $holders := dict "operator.token" "the operator" "metrics.token" "the metrics reader" }}
{{- range $name, $tenant := .Values.tenants }}
  {{- $table := omit $tenant "tokens" "token_file" }}
  {{- $files := list }}
  {{- with dig "token_file" (printf "%s.token" $name) $tenant }}
    {{- $_ := set $table "token_file" . }}
    {{- $files = append $files . }}
  {{- end }}
  {{- range $tenant.tokens }}
    {{- $file := printf "%s.%s.token" $name . }}
    {{- $_ := set $table (printf "tokens.%s.token_file" (toJson .)) $file }}
    {{- $files = append $files $file }}
  {{- end }}
  {{- range $files }}
    {{- if hasKey $holders . }}
      {{- fail (printf "tenants.%s and %s would share %s; each token needs a key of its own" $name (get $holders .) .) }}
    {{- end }}
    {{- $_ := set $holders . (printf "tenants.%s" $name) }}
  {{- else }}
    {{- fail (printf "tenants.%s has no token: its token_file is empty, and it has no tokens" $name) }}
  {{- end }}

[tenants.{{ toJson $name }}]
  {{- include "muster.toml" $table }}
{{- end }}
{{- end }}
