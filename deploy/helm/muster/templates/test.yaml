# Starts a job as a training pod would: it asks the Service for one, then dials the job's own port.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "muster.fullname" . }}-test
  labels: {{- include "muster.hookLabels" (dict "root" . "hook" "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    # Kept after it ends, for `helm test --logs`.
    helm.sh/hook-delete-policy: before-hook-creation
    {{- include "muster.hookAnnotations" . | nindent 4 }}
spec:
  restartPolicy: Never
  {{- include "muster.pod" . | nindent 2 }}
  containers:
    - name: test
      {{- include "muster.image" . | nindent 6 }}
      securityContext: {{- include "muster.noPrivileges" . | nindent 8 }}
      command:
        - muster
        - run
        - --job=helm-test
        - --
        - bash
        - -ec
        - |
          # The image has no Python. These are PyTorch's greeting, set("k", "ok") and get("k").
          exec 3<>"/dev/tcp/${MUSTER_RELAY/://}"
          printf '\0\xce\xf7\x85\x3c' >&3
          printf '\1\1\0\0\0\0\0\0\0k\2\0\0\0\0\0\0\0ok' >&3
          printf '\3\1\0\0\0\0\0\0\0k' >&3
          timeout 60 head -c 10 <&3 | grep -q ok
          echo "A job at $MUSTER_JOB_ADDR:$MUSTER_JOB_PORT stored a key and gave it back."
      env:
        - name: MUSTER_SERVER
          value: {{ include "muster.server" . }}
        - name: MUSTER_TOKEN_FILE
          value: /etc/muster/operator.token
        {{- if .Values.tls.admin }}
        - name: MUSTER_CA
          value: /etc/muster/ca.crt
        {{- end }}
        - name: MUSTER_LAUNCH_ID
          valueFrom:
            fieldRef: {fieldPath: metadata.uid}
        - name: XDG_CACHE_HOME
          value: /var/cache/test
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: 100m, memory: 128Mi}
      volumeMounts:
        - {name: config, mountPath: /etc/muster, readOnly: true}
        - {name: cache, mountPath: /var/cache/test}
  volumes:
    - name: config
      projected:
        defaultMode: 288 # 0440
        sources:
          - secret:
              name: {{ include "muster.tokensSecret" . }}
              items: [{key: operator.token, path: operator.token}]
          {{- if .Values.tls.admin }}
          - secret:
              name: {{ .Values.tls.secret }}
              items: [{key: ca.crt, path: ca.crt}]
          {{- end }}
    - {name: cache, emptyDir: {}}
