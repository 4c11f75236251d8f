{{- /* One way in: (list $ PORT COMPONENT...). */}}
{{- define "baton.allow" -}}
- ports: [{port: {{ index . 1 }}}]
  from:
    - podSelector:
        {{- include "baton.anyOf" (prepend (slice . 2) (first .)) | nindent 8 }}
{{- end }}

{{- /* A policy up to its rules: (list $ NAME COMPONENT...). */}}
{{- define "baton.policy" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (slice . 0 2) | nindent 2 }}
spec:
  podSelector:
    {{- include "baton.anyOf" (prepend (slice . 2) (first .)) | nindent 4 }}
  policyTypes: [Ingress]
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- range $role, $port := dict "gateway" 8000 "router" 50051 }}
---
{{ include "baton.policy" (list $ $role $role) }}
  ingress:
    - ports: [{port: {{ $port }}}]
      {{- with $.Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if eq $role "router" }}
    {{- include "baton.allow" (list $ $port "gateway" "router") | nindent 4 }}
    {{- end }}
{{- end }}
---
{{ include "baton.policy" (list . "nodes" "prefill" "decode") }}
  ingress:
    {{- include "baton.allow" (list . 50052 "router") | nindent 4 }}
    {{- include "baton.allow" (list . 8998 "prefill" "decode") | nindent 4 }}
    {{- if eq (include "baton.flag" (list . "decode" "transport")) "nixl" }}
    # NIXL picks its own ports.
    - from:
        - podSelector:
            {{- include "baton.anyOf" (list . "prefill" "decode") | nindent 12 }}
    {{- end }}
{{- if or .Values.networkPolicy.scrapers .Values.monitoring.bundled }}
---
{{ include "baton.policy" (list . "metrics" "gateway" "router" "prefill" "decode") }}
  ingress:
    - ports: [{port: http}]
      from:
        {{- with .Values.networkPolicy.scrapers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if .Values.monitoring.bundled }}
        - podSelector:
            {{- include "baton.selector" (list . "prometheus") | nindent 12 }}
        {{- end }}
{{- end }}
{{- if not .Values.etcd.external.urls }}
---
{{ include "baton.policy" (list . "etcd" "etcd") }}
  ingress:
    {{- include "baton.allow" (list . 2379 "gateway" "router" "prefill" "decode" "etcd") | nindent 4 }}
    {{- include "baton.allow" (list . 2380 "etcd") | nindent 4 }}
{{- end }}
{{- if .Values.monitoring.bundled }}
---
{{ include "baton.policy" (list . "prometheus" "prometheus") }}
  ingress:
    {{- include "baton.allow" (list . 9090 "grafana" "scaler") | nindent 4 }}
---
# Grafana has no login, so only `kubectl port-forward` may reach it.
{{ include "baton.policy" (list . "closed" "grafana" "scaler") }}
{{- end }}
{{- end }}
