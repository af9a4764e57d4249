{{- if .Values.networkPolicy.enabled }}
{{- $ports := .Values.ports }}
# Egress is left open: the server dials etcd, its peers and the ranks of a bootstrap.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "muster.fullname" . }}
  labels: {{- include "muster.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "muster.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* A rule whose `from` is empty admits everyone. */}}
    {{- with .Values.networkPolicy.clients }}
    # No ports, since clients may use all that the server listens on. Some plug-ins would cut a range
    # down to its first port, and a list of thousands could fill their tables.
    - from: {{- toYaml . | nindent 8 }}
    {{- end }}
    - from:
        - podSelector:
            matchLabels: {{- include "muster.selector" . | nindent 14 }}
        {{- with .Values.networkPolicy.monitors }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        - {port: {{ int $ports.admin }}}
    # `helm test` dials a job's port too.
    - from:
        - podSelector:
            matchLabels: {{- include "muster.hookSelector" (dict "root" . "hook" "test") | nindent 14 }}
{{- end }}
