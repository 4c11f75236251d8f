{{- range $component := list "gateway" "router" "prefill" "decode" "etcd" }}
{{- $values := get $.Values $component }}
{{- if or (int ($values.replicas).max) (and (eq $component "etcd") (not $values.external.urls)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: 1
  {{- if ne $component "etcd" }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
  selector:
    {{- include "baton.selector" (list $ $component) | nindent 4 }}
{{- end }}
{{- end }}
