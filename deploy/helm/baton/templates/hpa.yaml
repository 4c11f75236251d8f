{{- range $role := list "gateway" "router" "prefill" "decode" }}
{{- $it := list $ $role }}
{{- $values := get $.Values $role }}
{{- if and (eq $.Values.autoscaling.scaler "hpa") (include "baton.isScaled" $it) }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "baton.name" $ }}-{{ $role }}}
  minReplicas: {{ $values.replicas.min }}
  maxReplicas: {{ $values.replicas.max }}
  metrics:
    {{- if include "baton.isPlanned" $it }}
    # A pod's role may differ from its Deployment's. The two counts give the right total, and the planner splits it.
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Service, name: {{ include "baton.name" $ }}-router}
        metric:
          name: baton_planner_wanted_nodes
          selector:
            matchLabels: {role: {{ $role }}}
        target: {type: AverageValue, averageValue: "1"}
    {{- else }}
    {{- range $values.signals }}
    - type: Pods
      pods:
        metric:
          name: {{ .metric }}
          {{- with .labels }}
          selector:
            matchLabels: {{ toJson . }}
          {{- end }}
        target: {type: AverageValue, averageValue: "{{ int .target }}"}
    {{- end }}
    {{- end }}
  behavior:
    scaleUp: {stabilizationWindowSeconds: 60}
    scaleDown: {stabilizationWindowSeconds: {{ $.Values.autoscaling.scaleDownSeconds }}}
{{- end }}
{{- end }}
