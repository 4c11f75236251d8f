# A trial on CPUs. values-gpu.yaml serves an 8B model, and docs/deployment.md explains the choices.

image:
  repository: baton
  tag: cpu
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Hugging Face name, or a folder under /cache or in one of extraVolumes.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# A Secret whose key `token` opens a gated or private model.
modelTokenSecret: ""

# Flags without their dashes. Each part takes those that it knows. A role's own `flags` beat these.
flags:
  host: 0.0.0.0  # "::" in an IPv6 cluster
  device: cpu
  threads: 2
  kv-tokens: 16384
  transport: tcp  # pods share no memory, even on one machine
  no-cpu-affinity: true  # pods cannot see each other's claims, so all of a machine's would pick the same cores

# A Secret with api-key, admin-key and cluster-secret. If empty, the chart makes one and keeps it through upgrades.
keysSecret: ""
# A Secret with ca.crt, tls.crt and tls.key turns on mutual TLS. Its certificate must hold `serverName`.
tls:
  secret: ""
  serverName: baton

# A role is autoscaled if its replicas' max is above their min. A signal's target is for one pod.
gateway:
  replicas: {min: 1, max: 3}
  signals:
    - {metric: baton_gateway_open_requests, target: 200}
  flags: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  startupSeconds: 120
  # Gateways and routers finish their streams, so this must cover the longest reply.
  drainSeconds: 600
  # Whether an update starts a new pod before it stops an old one.
  surge: true
  nodeSelector: {}
  tolerations: []
  affinity: {}
  service: {type: ClusterIP, annotations: {}}

router:
  replicas: {min: 1, max: 3}
  signals:
    - {metric: baton_router_open_requests, target: 200}
  flags: {}
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 2Gi}
  startupSeconds: 600
  drainSeconds: 600
  surge: true
  nodeSelector: {}
  tolerations: []
  affinity: {}

prefill:
  replicas: {min: 1, max: 2}
  signals:
    - {metric: baton_node_queued_tokens, target: 1024}
  flags: {}
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 4Gi}
  # The download, the load and the kernels' compilation.
  startupSeconds: 900
  # A node hands its requests over at once. Only the last one has to finish them.
  drainSeconds: 600
  surge: true
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  sharedMemory: 256Mi

decode:
  replicas: {min: 1, max: 2}
  signals:
    - {metric: baton_node_running_requests, target: 16}
    - {metric: baton_node_kv_pages, labels: {state: in_use}, target: 768}
  flags: {}
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 4Gi}
  startupSeconds: 900
  drainSeconds: 600
  surge: true
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  sharedMemory: 256Mi

autoscaling:
  # hpa needs the custom metrics API, as prometheus-adapter serves it. bundled needs monitoring.bundled.
  # With none, each role has its min.
  scaler: hpa
  # A role shrinks to the most that it has needed for this long.
  scaleDownSeconds: 600

# /cache holds models and compiled kernels. It is `existingClaim`, or a new ReadWriteMany claim of `storageClass`,
# or with neither a folder that lasts as long as its pod.
modelCache: {existingClaim: "", storageClass: "", size: 10Gi}
# The nodes' --kv-store, on a volume that is chosen in the same way. Keep the flag kv-store-size below `size`.
kvStore: {enabled: false, existingClaim: "", storageClass: "", size: 12Gi}

etcd:
  # With URLs here, the chart starts no etcd.
  external:
    urls: []
    # A Secret with ca.crt, and with tls.crt and tls.key if `clientCertificate`.
    tlsSecret: ""
    clientCertificate: false
    # A Secret with username and password.
    userSecret: ""
  # etcd holds only leases, so a member that loses its data just joins again. Claims keep the quorum when two do.
  persistence: {enabled: false, storageClass: "", size: 4Gi}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

networkPolicy:
  enabled: true
  # Who may call the gateways and the routers' gRPC, as NetworkPolicy peers. If empty, anyone with the API key.
  clients: []
  # Who may read the metrics.
  scrapers:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

monitoring:
  # A PodMonitor, a PrometheusRule and the dashboards' ConfigMap. auto makes them if the operator's CRDs exist.
  operator: auto
  # The labels by which your Prometheus selects them, such as {release: kube-prometheus-stack}.
  labels: {}
  # A Prometheus and a Grafana of the release's own. Their history lasts as long as their pods.
  bundled: false
  prometheusImage: prom/prometheus:v3.5.0
  grafanaImage: grafana/grafana:12.1.0

# For gateways, routers and nodes.
podAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
