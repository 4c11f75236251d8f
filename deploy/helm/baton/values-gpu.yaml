# An 8B model on three to twelve GPUs of 80 GB, one for each node.
# With the flags tp-size and pp-size, a pod asks for a GPU for each rank. Raise its cpu and memory yourself.

image:
  tag: cuda

model: Qwen/Qwen3-8B

flags:
  device: cuda
  threads: 4
  kv-tokens: null  # sized from the GPU's memory: about 22,000 pages

gateway:
  replicas: {min: 2, max: 8}
  resources:
    requests: {cpu: 1, memory: 1Gi}
    limits: {memory: 4Gi}

router:
  replicas: {min: 2, max: 8}
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {memory: 8Gi}

prefill:
  replicas: {min: 1, max: 4}
  signals:
    - {metric: baton_node_queued_tokens, target: 8192}
  resources: &resources
    requests: {cpu: 4, memory: 32Gi, nvidia.com/gpu: 1}
    limits: {memory: 32Gi, nvidia.com/gpu: 1}
  startupSeconds: 1800
  surge: false  # an update must not wait for a spare GPU
  tolerations: &tolerations
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  sharedMemory: 2Gi

decode:
  replicas: {min: 2, max: 8}
  signals:
    - {metric: baton_node_running_requests, target: 96}
    - {metric: baton_node_kv_pages, labels: {state: in_use}, target: 16000}
  resources: *resources
  startupSeconds: 1800
  surge: false
  tolerations: *tolerations
  sharedMemory: 2Gi

# Name a ReadWriteMany storageClass here, or each new pod downloads its own 16 GB.
modelCache:
  size: 40Gi

etcd:
  persistence:
    enabled: true
