# FULLNAME, below, is the Service's name and begins the others. It is the release's name unless set here.
# Choose both overrides before you install: a change makes new servers beside the draining ones.
fullnameOverride: ""
# Replaces `muster` in the label app.kubernetes.io/name, and makes FULLNAME the release's name with
# this added. Two copies of the chart in one release each need their own.
nameOverride: ""

# Build it from deploy/container/Containerfile, and push it to a registry of yours.
image:
  repository: muster
  # By default, the chart's appVersion.
  tag: ""
  # As in "sha256:...". It is used in place of the tag.
  digest: ""
  # Always, IfNotPresent or Never. By default, Kubernetes chooses.
  pullPolicy: ""
  # The names of Secrets, for the pods' imagePullSecrets.
  pullSecrets: []

# More than one server is a pool, which needs etcd.
replicas: 1
etcd:
  # As in ["http://etcd-0.etcd:2379", "http://etcd-1.etcd:2379"]. Pools that share an etcd each need
  # their own settings.etcd_prefix. The chart brings no etcd.
  urls: []

# A Secret of yours, by default FULLNAME-tokens, which must exist before the release. It has the keys
# operator.token, metrics.token for Prometheus, and NAME.token for each tenant. Its keys are files
# beside muster.toml, so a tenant's client_ca can be one too.
tokensSecret: ""

# Each is a [tenants.NAME] table, as in `vision: {jobs_max: 100, bytes_max: 4GiB}`.
# A tenant's jobs admit only the pods and hosts of its launches, and any in `networks: [10.2.0.0/16]`.
# `tokens: [b]` gives it a further token, from the key NAME.b.token, and `token_file: ""` drops NAME.token.
# A change restarts nothing; the servers apply it on SIGHUP.
tenants: {}

# Other keys of muster.toml, as in `stuck_after: 2m`. A change replaces the pods, draining each.
settings:
  log_format: json

# "[::]" on an IPv6 cluster.
listenHost: 0.0.0.0
ports:
  # A job that takes no token, for whoever can reach the pod. Unless set, it is on loopback.
  # standing: 29500
  admin: 29501
  # Relays and ranks dial these on the pod itself, so no Service lists them.
  firstJob: 20000
  lastJob: 27999

# For nodes outside the cluster, or to use the node's sysctls. NetworkPolicy then has no effect.
hostNetwork: false

tls:
  # A Secret with tls.crt and tls.key, and with ca.crt if `admin` is on.
  secret: ""
  # HTTPS on the admin port. The certificate must name FULLNAME.NAMESPACE.svc and localhost,
  # and in a pool *.FULLNAME-pods.NAMESPACE.svc too.
  admin: false

# How long a pod that is told to stop waits for its jobs. Those still running then are broken, unless
# they are relayed and `persistence` is on. A pool moves its relayed jobs away at once.
drainSeconds: 86400

# A lone server's journals always outlast its container. On a volume claim they outlast its pod too,
# and jobs dial the pod's name in place of its address. With hostNetwork they dial the node's address,
# so keep the pod on one node with nodeSelector. A pool needs none.
persistence:
  enabled: false
  # Four times memory_max, and 1 MiB for each job.
  size: 10Gi
  # By default, the cluster's.
  storageClass: ""
  # A claim of yours, in place of the chart's FULLNAME-state, which `helm uninstall` deletes.
  existingClaim: ""

# Where deploy/container/seccomp.json is, under each kubelet's seccomp directory. Without it the
# runtime's own profile applies, which blocks io_uring, and the server uses epoll.
seccompProfile: ""

# As in `net.core.somaxconn: 65535`. The kubelet must allow each with --allowed-unsafe-sysctls.
sysctls: {}

# There is one reactor for each core of the CPU limit, and memory_max is half the memory limit.
resources:
  requests: {cpu: 2, memory: 4Gi}
  limits: {cpu: 2, memory: 4Gi}

# These need the Prometheus operator.
monitoring:
  serviceMonitor: false
  # Makes a PrometheusRule: --set-file monitoring.rules=deploy/prometheus/muster-alerts.yml
  rules: ""
  # Whatever labels your Prometheus selects by.
  labels: {}

networkPolicy:
  enabled: false
  # Who may reach every port of the pods: the admin port, jobs' ports and any sidecar's.
  clients:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {muster-client: "true"}
  # Who may reach the admin port alone.
  monitors:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# These are for the servers' pods, and for those of the check and of `helm test`.
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []

# For the servers' pods alone. By default, a pool's servers prefer separate nodes.
affinity: {}
