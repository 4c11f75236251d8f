{{- $wanted := .Values.monitoring.operator }}
{{- if kindIs "string" $wanted }}{{ $wanted = .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor" }}{{ end }}
{{- if $wanted }}
{{- $name := include "baton.name" . }}
{{- $labels := merge (include "baton.labels" (list . "monitoring") | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    {{- include "baton.anyOf" (list . "gateway" "router" "prefill" "decode") | nindent 4 }}
  podMetricsEndpoints:
    - port: http
      interval: 10s
      honorLabels: true
      # The labels of /metrics/targets, and the Service that an autoscaler asks for the planner's counts.
      relabelings:
        - {targetLabel: job, replacement: baton}
        - {targetLabel: member, sourceLabels: [__meta_kubernetes_pod_name]}
        - {targetLabel: role, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
        - {targetLabel: service, sourceLabels: [role], regex: router, replacement: {{ $name }}-router}
{{- range $_, $rules := .Files.Glob "files/alerts.yml" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- toString $rules | trim | nindent 2 }}
{{- end }}
{{- end }}
{{- if or $wanted .Values.monitoring.bundled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list . "dashboards") | nindent 2 }}
    {{- if $wanted }}
    grafana_dashboard: "1"
    {{- end }}
data:
  {{- range $path, $dashboard := .Files.Glob "files/dashboards/*.json" }}
  baton-{{ base $path }}: {{ toString $dashboard | mustFromJson | toJson | quote }}
  {{- end }}
{{- end }}
