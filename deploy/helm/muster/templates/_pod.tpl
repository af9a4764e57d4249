{{- define "muster.podLabels" -}}
{{- range $name, $_ := include "muster.labels" . | fromYaml }}
  {{- if hasKey ($.Values.podLabels | default dict) $name }}
    {{- fail (printf "podLabels cannot have %s, which is the chart's to set" $name) }}
  {{- end }}
{{- end }}
{{- .Values.podLabels | default dict | toYaml }}
{{- end }}

{{/* A mesh's sidecar would keep a hook's pod from finishing. */}}
{{- define "muster.hookLabels" -}}
{{- $ours := include "muster.hookSelector" . | fromYaml | merge (dict "sidecar.istio.io/inject" "false") }}
{{- include "muster.podLabels" .root | fromYaml | merge $ours | toYaml }}
{{- end }}

{{- define "muster.hookAnnotations" -}}
{{ merge (dict "linkerd.io/inject" "disabled") (.Values.podAnnotations | default dict) | toYaml }}
{{- end }}

{{/* What the hooks share with the servers, so that the check fails wherever they would not start. */}}
{{- define "muster.pod" -}}
automountServiceAccountToken: false
# They would add MUSTER_* variables, which are settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  # Or each new pod would open the journals to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
  {{- with .Values.sysctls }}
  {{- if $.Values.hostNetwork }}
    {{- fail "with hostNetwork, set sysctls on the nodes" }}
  {{- end }}
  sysctls:
    {{- range $name, $value := . }}
    - {name: {{ $name }}, value: {{ toJson $value | trimAll "\"" | quote }}}
    {{- end }}
  {{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ . }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "muster.image" -}}
{{- $image := .Values.image -}}
{{- if $image.digest -}}
image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion) | quote }}
{{- end }}
{{- with $image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}

{{- define "muster.noPrivileges" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "muster.container" -}}
{{ include "muster.image" . }}
env:
  - name: MUSTER_ADVERTISE
    {{- if and (include "muster.claim" .) (not .Values.hostNetwork) }}
    # Relays must find the next pod, which has another address.
    value: {{ include "muster.statefulSet" . }}-0.{{ include "muster.fullname" . }}-pods.{{ .Release.Namespace }}.svc
    {{- else }}
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
    {{- end }}
  # Below the volume's top, which is root's and open to others. A key of muster.toml would lose to
  # the image's variable.
  - name: MUSTER_STATE_DIR
    value: /var/lib/muster/state
  {{- if and .Values.etcd.urls .Values.tls.admin }}
  # Peers check the certificate, which cannot know the pod's address.
  - name: POD_NAME
    valueFrom:
      fieldRef: {fieldPath: metadata.name}
  - name: MUSTER_ADVERTISE_ADMIN
    value: $(POD_NAME).{{ include "muster.fullname" . }}-pods.{{ .Release.Namespace }}.svc:{{ int .Values.ports.admin }}
  {{- end }}
  # The rest are for the muster command: the drain, and `kubectl exec`.
  - name: MUSTER_SERVER
    value: {{ include "muster.scheme" . }}://localhost:{{ int .Values.ports.admin }}
  - name: MUSTER_TOKEN_FILE
    value: /etc/muster/operator.token
  {{- if .Values.tls.admin }}
  - name: MUSTER_CA
    value: /etc/muster/ca.crt
  {{- end }}
securityContext:
  {{- include "muster.noPrivileges" . | nindent 2 }}
  {{- with .Values.seccompProfile }}
  seccompProfile: {type: Localhost, localhostProfile: {{ quote . }}}
  {{- end }}
volumeMounts:
  - {name: config, mountPath: /etc/muster, readOnly: true}
  - {name: state, mountPath: /var/lib/muster}
{{- end }}
