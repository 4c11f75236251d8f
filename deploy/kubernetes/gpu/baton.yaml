# Made by deploy/render; change the chart, not this. docs/deployment.md says how to make the Secret baton-keys.
---
# Source: baton/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-gateway
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: gateway
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [gateway]}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
---
# Source: baton/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-router
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [router]}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}]
    - ports: [{port: 50051}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [gateway, router]}
---
# Source: baton/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-nodes
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: nodes
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50052}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [router]}
    - ports: [{port: 8998}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
---
# Source: baton/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-metrics
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: metrics
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [gateway, router, prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/name: prometheus
---
# Source: baton/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-etcd
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: etcd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [etcd]}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 2379}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [gateway, router, prefill, decode, etcd]}
    - ports: [{port: 2380}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [etcd]}
---
# Source: baton/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-gateway
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: gateway
---
# Source: baton/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-router
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: router
---
# Source: baton/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-prefill
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: prefill
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: prefill
---
# Source: baton/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-decode
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: decode
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: decode
---
# Source: baton/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-etcd
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: etcd
---
# Source: baton/templates/etcd.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton-etcd
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: etcd
data:
  etcd_member.py: |
    """Starts one etcd member with etcd's own flags, whether it is new, restarted, or has lost its data.
    
    Raft forbids a member to forget what it promised, so one with no data first has its old self removed.
    """
    
    import argparse
    import json
    import os
    import sys
    import time
    from pathlib import Path
    from typing import Any
    from urllib.request import ProxyHandler, build_opener
    
    CLIENT_PORT = 2379
    TIMEOUT_S = 3.0
    RETRY_S = 1.0
    
    
    def call(url: str, method: str, **request: Any) -> Any:
        direct = build_opener(ProxyHandler({}))
        with direct.open(f"{url}/v3/cluster/member/{method}", json.dumps(request).encode(), TIMEOUT_S) as reply:
            return json.load(reply)
    
    
    def answers(url: str) -> bool:
        try:
            call(url, "list")
        except OSError:
            return False
        return True
    
    
    def make_room(url: str, peer_url: str) -> None:
        """Leaves the cluster with a member at `peer_url` that has never run."""
        own = next((member for member in call(url, "list")["members"] if peer_url in member["peerURLs"]), None)
        if own and not own.get("clientURLs"):
            return
        if own:
            call(url, "remove", ID=own["ID"])
        call(url, "add", peerURLs=[peer_url])
    
    
    def cluster_state(name: str, peer_urls: dict[str, str]) -> str:
        others = [f"{url.rpartition(':')[0]}:{CLIENT_PORT}" for other, url in peer_urls.items() if other != name]
        # If a cluster that does not answer knows this member, etcd itself refuses to start anew.
        while url := next(filter(answers, others), None):
            try:
                make_room(url, peer_urls[name])
                return "existing"
            except OSError as error:
                print(f"cannot join through {url} yet, which needs both other members up: {error}", flush=True)
                time.sleep(RETRY_S)
        return "new"
    
    
    def main() -> None:
        parser = argparse.ArgumentParser(allow_abbrev=False)
        for flag in ("--name", "--data-dir", "--initial-cluster"):
            parser.add_argument(flag, required=True)
        flags, _ = parser.parse_known_args()
        peer_urls = dict(entry.split("=") for entry in flags.initial_cluster.split(","))
        has_data = any(Path(flags.data_dir, "member/wal").glob("*.wal"))
        state = "existing" if has_data else cluster_state(flags.name, peer_urls)
        os.execvp("etcd", ["etcd", *sys.argv[1:], f"--initial-cluster-state={state}"])
    
    
    if __name__ == "__main__":
        main()
---
# Source: baton/templates/flags.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton-flags
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: flags
data:
  flags.json: |
    {
      "cluster": "baton",
      "device": "cuda",
      "etcd": "http://baton-etcd-0.baton-etcd:2379,http://baton-etcd-1.baton-etcd:2379,http://baton-etcd-2.baton-etcd:2379",
      "host": "0.0.0.0",
      "no-cpu-affinity": true,
      "threads": 4,
      "transport": "tcp"
    }
---
# Source: baton/templates/etcd.yaml
apiVersion: v1
kind: Service
metadata:
  name: baton-etcd
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: etcd
spec:
  clusterIP: None
  # Members are ready only once they have found each other.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: etcd
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
# Source: baton/templates/services.yaml
apiVersion: v1
kind: Service
metadata:
  name: baton-gateway
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: gateway
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Source: baton/templates/services.yaml
# For gRPC callers. Gateways find the routers through etcd.
apiVersion: v1
kind: Service
metadata:
  name: baton-router
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
spec:
  selector:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# Source: baton/templates/roles.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-gateway
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: gateway
spec:
  progressDeadlineSeconds: 1320
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: baton
        app.kubernetes.io/instance: "baton"
        app.kubernetes.io/component: gateway
      annotations:
        checksum/flags: 9dd6a4f1c38fb0f9c37485f2027c61b431f9d9c9e7fc93cb6df4102388304056
    spec:
      enableServiceLinks: false
      # The sandbox is then process 1, so SIGTERM also ends a program that has no handler yet.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
              app.kubernetes.io/component: gateway
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 605
      containers:
        - name: gateway
          image: "baton:cuda"
          imagePullPolicy: IfNotPresent
          command: [baton]
          args:
            - gateway
            - --config=/config/flags.json
            - --advertise-host=$(POD_IP)
            - --port=8000
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: HOME, value: /tmp}
            - {name: XDG_CACHE_HOME, value: /cache}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: NUMBA_CACHE_DIR, value: /cache/numba}
            - {name: TRITON_CACHE_DIR, value: /cache/triton}
            - {name: OPENBLAS_NUM_THREADS, value: "1"}
            - {name: TOKENIZERS_PARALLELISM, value: "false"}
            - name: BATON_API_KEY
              valueFrom:
                secretKeyRef: {name: "baton-keys", key: api-key}
            - name: BATON_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: "baton-keys", key: admin-key}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # A drain refuses new calls, so the Service must have stopped sending them.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            limits:
              memory: 4Gi
            requests:
              cpu: 1
              memory: 1Gi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap:
            name: baton-flags
        - name: tmp
          emptyDir: {}
---
# Source: baton/templates/roles.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-router
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
spec:
  progressDeadlineSeconds: 1800
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: baton
        app.kubernetes.io/instance: "baton"
        app.kubernetes.io/component: router
      annotations:
        checksum/flags: 9dd6a4f1c38fb0f9c37485f2027c61b431f9d9c9e7fc93cb6df4102388304056
    spec:
      enableServiceLinks: false
      # The sandbox is then process 1, so SIGTERM also ends a program that has no handler yet.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
              app.kubernetes.io/component: router
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 605
      containers:
        - name: router
          image: "baton:cuda"
          imagePullPolicy: IfNotPresent
          command: [baton]
          args:
            - router
            - "Qwen/Qwen3-8B"
            - --config=/config/flags.json
            - --advertise-host=$(POD_IP)
            - --grpc-port=50051
            - --metrics-port=9100
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: HOME, value: /tmp}
            - {name: XDG_CACHE_HOME, value: /cache}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: NUMBA_CACHE_DIR, value: /cache/numba}
            - {name: TRITON_CACHE_DIR, value: /cache/triton}
            - {name: OPENBLAS_NUM_THREADS, value: "1"}
            - {name: TOKENIZERS_PARALLELISM, value: "false"}
            - name: BATON_API_KEY
              valueFrom:
                secretKeyRef: {name: "baton-keys", key: api-key}
            - name: BATON_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: "baton-keys", key: admin-key}
            - name: BATON_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: "baton-keys", key: cluster-secret}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 9100}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # A drain refuses new calls, so the Service must have stopped sending them.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            limits:
              memory: 8Gi
            requests:
              cpu: 1
              memory: 2Gi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: config, mountPath: /config}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          emptyDir:
            sizeLimit: 40Gi
        - name: config
          configMap:
            name: baton-flags
        - name: tmp
          emptyDir: {}
---
# Source: baton/templates/roles.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-prefill
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: prefill
spec:
  progressDeadlineSeconds: 3000
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: prefill
  template:
    metadata:
      labels:
        app.kubernetes.io/name: baton
        app.kubernetes.io/instance: "baton"
        app.kubernetes.io/component: prefill
      annotations:
        checksum/flags: 9dd6a4f1c38fb0f9c37485f2027c61b431f9d9c9e7fc93cb6df4102388304056
    spec:
      enableServiceLinks: false
      # The sandbox is then process 1, so SIGTERM also ends a program that has no handler yet.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
              app.kubernetes.io/component: prefill
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 600
      containers:
        - name: prefill
          image: "baton:cuda"
          imagePullPolicy: IfNotPresent
          command: [baton]
          args:
            - prefill
            - "Qwen/Qwen3-8B"
            - --config=/config/flags.json
            - --advertise-host=$(POD_IP)
            - --node-port=50052
            - --bootstrap-port=8998
            - --metrics-port=9100
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: HOME, value: /tmp}
            - {name: XDG_CACHE_HOME, value: /cache}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: NUMBA_CACHE_DIR, value: /cache/numba}
            - {name: TRITON_CACHE_DIR, value: /cache/triton}
            - {name: OPENBLAS_NUM_THREADS, value: "1"}
            - {name: TOKENIZERS_PARALLELISM, value: "false"}
            - name: BATON_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: "baton-keys", key: cluster-secret}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: kv, containerPort: 8998}
            - {name: http, containerPort: 9100}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits:
              memory: 32Gi
              nvidia.com/gpu: 1
            requests:
              cpu: 4
              memory: 32Gi
              nvidia.com/gpu: 1
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: config, mountPath: /config}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          emptyDir:
            sizeLimit: 40Gi
        - name: config
          configMap:
            name: baton-flags
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 2Gi
        - name: tmp
          emptyDir: {}
---
# Source: baton/templates/roles.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-decode
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: decode
spec:
  progressDeadlineSeconds: 3000
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: decode
  template:
    metadata:
      labels:
        app.kubernetes.io/name: baton
        app.kubernetes.io/instance: "baton"
        app.kubernetes.io/component: decode
      annotations:
        checksum/flags: 9dd6a4f1c38fb0f9c37485f2027c61b431f9d9c9e7fc93cb6df4102388304056
    spec:
      enableServiceLinks: false
      # The sandbox is then process 1, so SIGTERM also ends a program that has no handler yet.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
              app.kubernetes.io/component: decode
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 600
      containers:
        - name: decode
          image: "baton:cuda"
          imagePullPolicy: IfNotPresent
          command: [baton]
          args:
            - decode
            - "Qwen/Qwen3-8B"
            - --config=/config/flags.json
            - --advertise-host=$(POD_IP)
            - --node-port=50052
            - --bootstrap-port=8998
            - --metrics-port=9100
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: HOME, value: /tmp}
            - {name: XDG_CACHE_HOME, value: /cache}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: NUMBA_CACHE_DIR, value: /cache/numba}
            - {name: TRITON_CACHE_DIR, value: /cache/triton}
            - {name: OPENBLAS_NUM_THREADS, value: "1"}
            - {name: TOKENIZERS_PARALLELISM, value: "false"}
            - name: BATON_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: "baton-keys", key: cluster-secret}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: kv, containerPort: 8998}
            - {name: http, containerPort: 9100}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits:
              memory: 32Gi
              nvidia.com/gpu: 1
            requests:
              cpu: 4
              memory: 32Gi
              nvidia.com/gpu: 1
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: config, mountPath: /config}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          emptyDir:
            sizeLimit: 40Gi
        - name: config
          configMap:
            name: baton-flags
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 2Gi
        - name: tmp
          emptyDir: {}
---
# Source: baton/templates/hpa.yaml
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: baton-gateway
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-gateway}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: baton_gateway_open_requests
        target: {type: AverageValue, averageValue: "200"}
  behavior:
    scaleUp: {stabilizationWindowSeconds: 60}
    scaleDown: {stabilizationWindowSeconds: 600}
---
# Source: baton/templates/hpa.yaml
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: baton-router
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-router}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: baton_router_open_requests
        target: {type: AverageValue, averageValue: "200"}
  behavior:
    scaleUp: {stabilizationWindowSeconds: 60}
    scaleDown: {stabilizationWindowSeconds: 600}
---
# Source: baton/templates/hpa.yaml
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: baton-prefill
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: prefill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-prefill}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric:
          name: baton_node_queued_tokens
        target: {type: AverageValue, averageValue: "8192"}
  behavior:
    scaleUp: {stabilizationWindowSeconds: 60}
    scaleDown: {stabilizationWindowSeconds: 600}
---
# Source: baton/templates/hpa.yaml
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: baton-decode
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: decode
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-decode}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: baton_node_running_requests
        target: {type: AverageValue, averageValue: "96"}
    - type: Pods
      pods:
        metric:
          name: baton_node_kv_pages
          selector:
            matchLabels: {"state":"in_use"}
        target: {type: AverageValue, averageValue: "16000"}
  behavior:
    scaleUp: {stabilizationWindowSeconds: 60}
    scaleDown: {stabilizationWindowSeconds: 600}
---
# Source: baton/templates/etcd.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: baton-etcd
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: etcd
spec:
  replicas: 3
  serviceName: baton-etcd
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: etcd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: baton
        app.kubernetes.io/instance: "baton"
        app.kubernetes.io/component: etcd
    spec:
      enableServiceLinks: false
      # The sandbox is then process 1, so SIGTERM also ends a program that has no handler yet.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
              app.kubernetes.io/component: etcd
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      containers:
        - name: etcd
          image: "baton:cuda"
          imagePullPolicy: IfNotPresent
          command: [python, /scripts/etcd_member.py]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/data/etcd
            - --initial-cluster=baton-etcd-0=http://baton-etcd-0.baton-etcd:2380,baton-etcd-1=http://baton-etcd-1.baton-etcd:2380,baton-etcd-2=http://baton-etcd-2.baton-etcd:2380
            - --initial-advertise-peer-urls=http://$(POD_NAME).baton-etcd:2380
            - --advertise-client-urls=http://$(POD_NAME).baton-etcd:2379
            - --listen-client-urls=http://0.0.0.0:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --auto-compaction-retention=5m
            - --snapshot-count=10000
            - --logger=zap
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          # /health needs a quorum, which no restart would bring back.
          startupProbe:
            tcpSocket: {port: peer}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: peer}
            periodSeconds: 10
            failureThreshold: 6
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 50m
              memory: 128Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scripts, mountPath: /scripts}
            - {name: data, mountPath: /data}
      volumes:
        - name: scripts
          configMap: {name: baton-etcd}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
