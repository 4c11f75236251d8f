{{- define "baton.prometheusFiles" -}}
prometheus.yml: |
  global: {scrape_interval: 5s, evaluation_interval: 10s}
  rule_files: [/config/alerts*.yml]
  scrape_configs:
    - job_name: baton
      honor_labels: true
      http_sd_configs:
        - url: http://{{ include "baton.name" . }}-gateway:8000/metrics/targets
          refresh_interval: 5s
          authorization: {type: Bearer, credentials_file: /keys/api-key}
{{- with .Files.Glob "files/alerts.yml" }}
{{ .AsConfig }}
{{- end }}
{{- end }}

{{- if .Values.monitoring.bundled }}
{{- $it := list . "prometheus" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
data:
  {{- include "baton.prometheusFiles" . | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
spec:
  selector:
    {{- include "baton.labels" $it | nindent 4 }}
  ports:
    - {name: http, port: 9090}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
spec:
  replicas: 1
  selector:
    {{- include "baton.selector" $it | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "baton.labels" $it | nindent 8 }}
      annotations:
        checksum/config: {{ include "baton.prometheusFiles" . | sha256sum }}
    spec:
      {{- include "baton.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: prometheus
          image: {{ quote .Values.monitoring.prometheusImage }}
          command: [prometheus]
          args: [--config.file=/config/prometheus.yml, --storage.tsdb.path=/data, --storage.tsdb.retention.size=4GB]
          ports:
            - {name: http, containerPort: 9090}
          startupProbe:
            httpGet: {path: /-/ready, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /-/ready, port: http}
          livenessProbe:
            httpGet: {path: /-/healthy, port: http}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 50m, memory: 256Mi}
            limits: {memory: 2Gi}
          {{- include "baton.container" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: keys, mountPath: /keys}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: {{ include "baton.name" . }}-prometheus}
        - name: keys
          secret:
            secretName: {{ include "baton.keysSecret" . | quote }}
            items: [{key: api-key, path: api-key}]
        - name: data
          emptyDir: {}
{{- end }}
