{{- if not .Values.etcd.external.urls }}
{{- $it := list . "etcd" }}
{{- $name := printf "%s-etcd" (include "baton.name" .) }}
{{- $persistence := .Values.etcd.persistence }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- if ne (empty .spec.volumeClaimTemplates) (not $persistence.enabled) }}
{{- fail (printf "etcd.persistence cannot change in place. Serving goes on without etcd, so first run: kubectl -n %s delete statefulset %s --cascade=foreground" $.Release.Namespace $name) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
spec:
  clusterIP: None
  # Members are ready only once they have found each other.
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.labels" $it | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
data:
  etcd_member.py: |
    {{- .Files.Get "files/etcd_member.py" | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
spec:
  replicas: 3
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    {{- include "baton.selector" $it | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "baton.labels" $it | nindent 8 }}
    spec:
      {{- include "baton.pod" . | nindent 6 }}
      {{- include "baton.placement" $it | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      containers:
        - name: etcd
          image: {{ include "baton.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, /scripts/etcd_member.py]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/data/etcd
            - --initial-cluster={{ range until 3 }}{{ if . }},{{ end }}{{ $name }}-{{ . }}=http://{{ $name }}-{{ . }}.{{ $name }}:2380{{ end }}
            - --initial-advertise-peer-urls=http://$(POD_NAME).{{ $name }}:2380
            - --advertise-client-urls=http://$(POD_NAME).{{ $name }}:2379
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
            {{- toYaml .Values.etcd.resources | nindent 12 }}
          {{- include "baton.container" . | nindent 10 }}
          volumeMounts:
            - {name: scripts, mountPath: /scripts}
            - {name: data, mountPath: /data}
      volumes:
        - name: scripts
          configMap: {name: {{ $name }}}
  {{- if not $persistence.enabled }}
        - name: data
          emptyDir: {}
  {{- else }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $persistence.size }}}
  {{- end }}
{{- end }}
