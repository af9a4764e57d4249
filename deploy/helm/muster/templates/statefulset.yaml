{{- /* Earlier charts did not shorten the name. Their pods then started only if the revision's hash was short. */}}
{{- $unshortened := include "muster.fullname" . }}
{{- if and (ne $unshortened (include "muster.statefulSet" .)) (lookup "apps/v1" "StatefulSet" .Release.Namespace $unshortened) }}
  {{- fail (printf "the StatefulSet needs a shorter name, and must not run beside the old one. First drain and remove that: kubectl -n %s delete --cascade=foreground statefulset %s" .Release.Namespace $unshortened) }}
{{- end -}}
# Not a Deployment, which would start a lone server's replacement while it drains: the nodes of one
# launch could then reach different servers.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "muster.statefulSet" . }}
  labels: {{- include "muster.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ include "muster.fullname" . }}-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "muster.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "muster.podLabels" . | fromYaml | merge (include "muster.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations:
        checksum/settings: {{ include "muster.settings" . | sha256sum | quote }}
        {{- /* The autoscaler would not wait for the drain. */}}
        {{- $stay := dict "cluster-autoscaler.kubernetes.io/safe-to-evict" "false" }}
        {{- merge (dict) (.Values.podAnnotations | default dict) $stay | toYaml | nindent 8 }}
    spec:
      # A minute beyond the drain, to stop cleanly. Another node uses the journals only after that.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 60 }}
      {{- include "muster.pod" . | nindent 6 }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      containers:
        - name: musterd
          {{- include "muster.container" . | nindent 10 }}
          command: [musterd, --config, /etc/muster/muster.toml]
          ports:
            {{- with .Values.ports.standing }}
            - {name: standing, containerPort: {{ int . }}}
            {{- end }}
            - {name: admin, containerPort: {{ int .Values.ports.admin }}}
          # Plain HTTP also with tls.admin, so that no probe waits behind handshakes.
          readinessProbe:
            httpGet: {path: /readyz, port: admin, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because a restart breaks every unprotected job.
          livenessProbe:
            httpGet: {path: /healthz, port: admin, scheme: HTTP}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
            # A server that fails this cannot drain either.
            terminationGracePeriodSeconds: 10
          lifecycle:
            preStop:
              exec:
                command: [muster, drain, --retry-for, "60", --timeout, {{ int .Values.drainSeconds }}s]
          resources: {{- toYaml .Values.resources | nindent 12 }}
      volumes:
        - name: config
          projected:
            defaultMode: 288 # 0440
            sources:
              - configMap: {name: {{ include "muster.fullname" . }}}
              - secret: {name: {{ include "muster.tokensSecret" . }}}
              {{- with .Values.tls.secret }}
              - secret: {name: {{ . }}}
              {{- end }}
        - name: state
          {{- with include "muster.claim" . }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          # No sizeLimit: past one the kubelet would evict the pod, and every job with it.
          emptyDir: {}
          {{- end }}
      affinity:
        {{- with .Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "muster.selector" . | nindent 20 }}
        {{- end }}
