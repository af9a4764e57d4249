{{- $scheme := include "muster.scheme" . -}}
# Not a Deployment, which would start a lone server's replacement while it drains: the nodes of one
# launch could then reach different servers.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "muster.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ .Release.Name }}-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "muster.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "muster.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ include "muster.settings" . | sha256sum | quote }}
        # The autoscaler would not wait for the drain.
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ int .Values.drainSeconds }}
      automountServiceAccountToken: false
      # They would add MUSTER_* variables, which are settings.
      enableServiceLinks: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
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
      containers:
        - name: musterd
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          command: [musterd, --config, /etc/muster/muster.toml]
          env:
            - name: MUSTER_ADVERTISE
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- if and .Values.etcd.urls .Values.tls.admin }}
            # Peers check the certificate, which cannot know the pod's address.
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: MUSTER_ADVERTISE_ADMIN
              value: $(POD_NAME).{{ .Release.Name }}-pods.{{ .Release.Namespace }}.svc:{{ int .Values.ports.admin }}
            {{- end }}
            # The rest are for the muster command: the drain below, and `kubectl exec`.
            - name: MUSTER_SERVER
              value: {{ $scheme }}://localhost:{{ int .Values.ports.admin }}
            - name: MUSTER_TOKEN_FILE
              value: /etc/muster/operator.token
            {{- if .Values.tls.admin }}
            - name: MUSTER_CA
              value: /etc/muster/ca.crt
            {{- end }}
          ports:
            {{- with .Values.ports.standing }}
            - {name: standing, containerPort: {{ int . }}}
            {{- end }}
            - {name: admin, containerPort: {{ int .Values.ports.admin }}}
          readinessProbe:
            httpGet: {path: /readyz, port: admin, scheme: {{ upper $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because a restart breaks every job.
          livenessProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ upper $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
            # A server that fails this cannot drain either.
            terminationGracePeriodSeconds: 10
          lifecycle:
            preStop:
              exec:
                command: [muster, drain, --retry-for, "60"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            {{- with .Values.seccompProfile }}
            seccompProfile: {type: Localhost, localhostProfile: {{ quote . }}}
            {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/muster, readOnly: true}
      volumes:
        - name: config
          projected:
            defaultMode: 288 # 0440
            sources:
              - configMap: {name: {{ .Release.Name }}}
              - secret: {name: {{ include "muster.tokensSecret" . }}}
              {{- with .Values.tls.secret }}
              - secret: {name: {{ . }}}
              {{- end }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "muster.selector" . | nindent 20 }}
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
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
