{{- $events := "pre-install,pre-upgrade,pre-rollback" -}}
# The new settings, for the check: the release's ConfigMap has the old ones until the check passes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "muster.fullname" . }}-check
  labels: {{- include "muster.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: {{ $events }}
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  muster.toml: |
    {{- include "muster.file" . | nindent 4 }}
---
# Asks the new image whether it would start, before a running server is drained for it.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "muster.fullname" . }}-check
  labels: {{- include "muster.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: {{ $events }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # Ends a check whose pod cannot start, for tools that would wait for ever.
  activeDeadlineSeconds: 600
  template:
    metadata:
      labels: {{- include "muster.hookLabels" (dict "root" . "hook" "check") | nindent 8 }}
      annotations: {{- include "muster.hookAnnotations" . | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "muster.pod" . | nindent 6 }}
      containers:
        - name: check
          {{- include "muster.container" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              # The loader also exits 1, if the binary cannot run at all.
              musterd --version
              # 1 says that this pod's host or limits fall short, and they are not the server's.
              musterd --config /etc/muster/muster.toml --check || [ $? = 1 ]
              {{- if .Values.tls.admin }}
              [ -s "$MUSTER_CA" ] || { echo "tls.admin needs ca.crt in tls.secret, to drain" >&2; exit 2; }
              {{- end }}
          # Small, to fit beside a running server.
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {cpu: 100m, memory: 128Mi}
      volumes:
        - name: config
          projected:
            defaultMode: 288 # 0440
            # Optional, so that a missing Secret fails the check at once and does not hold up its pod.
            sources:
              - configMap: {name: {{ include "muster.fullname" . }}-check}
              - secret: {name: {{ include "muster.tokensSecret" . }}, optional: true}
              {{- with .Values.tls.secret }}
              - secret: {name: {{ . }}, optional: true}
              {{- end }}
        # Never the claim, which the running server has.
        - {name: state, emptyDir: {}}
