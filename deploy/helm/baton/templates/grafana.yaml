{{- if .Values.monitoring.bundled }}
{{- $it := list . "grafana" }}
{{- $name := include "baton.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
data:
  {{- (.Files.Glob "files/grafana-*.yml").AsConfig | nindent 2 }}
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
    spec:
      {{- include "baton.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: grafana
          image: {{ quote .Values.monitoring.grafanaImage }}
          env:
            - {name: PROMETHEUS_URL, value: "http://{{ $name }}-prometheus:9090"}
            - {name: GF_AUTH_ANONYMOUS_ENABLED, value: "true"}
            - {name: GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION, value: "true"}
            - {name: GF_ANALYTICS_REPORTING_ENABLED, value: "false"}
            - {name: GF_PLUGINS_PREINSTALL_DISABLED, value: "true"}
          ports:
            - {name: http, containerPort: 3000}
          startupProbe:
            httpGet: {path: /api/health, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /api/health, port: http}
          livenessProbe:
            httpGet: {path: /api/health, port: http}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 1Gi}
          {{- include "baton.container" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/grafana/provisioning/datasources/baton.yml, subPath: grafana-datasource.yml}
            - {name: config, mountPath: /etc/grafana/provisioning/dashboards/baton.yml, subPath: grafana-dashboards.yml}
            - {name: dashboards, mountPath: /files/dashboards}
            - {name: data, mountPath: /var/lib/grafana}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ $name }}-grafana}
        - name: dashboards
          configMap: {name: {{ $name }}-dashboards}
        - name: data
          emptyDir: {}
        - name: tmp
          emptyDir: {}
{{- end }}
