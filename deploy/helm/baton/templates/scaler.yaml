{{- /* The PromQL for the pods that a role needs: (list $ ROLE). */}}
{{- define "baton.neededPods" -}}
{{- $ := first . }}{{ $role := last . }}{{ $needs := list }}
{{- if include "baton.isPlanned" . }}
  {{- $needs = list (printf "max(baton_planner_wanted_nodes{role=%q})" $role) }}
{{- else }}
  {{- range $index, $signal := (get $.Values $role).signals }}
    {{- $labels := list (printf "role=%q" $role) }}
    {{- range $label, $value := $signal.labels }}{{ $labels = append $labels (printf "%s=%q" $label $value) }}{{ end }}
    {{- $need := printf "avg_over_time(sum(%s{%s})[1m:10s]) / %d" $signal.metric (join "," $labels) (int $signal.target) }}
    {{- /* The label keeps `or` from dropping all but the first. */}}
    {{- $needs = append $needs (printf "label_replace(%s, \"signal\", \"%d\", \"\", \"\")" $need $index) }}
  {{- end }}
{{- end }}
{{- printf "ceil(max_over_time(max(%s)[%ds:10s]))" (join " or " $needs) (int $.Values.autoscaling.scaleDownSeconds) }}
{{- end }}

{{- $name := include "baton.name" . }}
{{- $plan := dict }}
{{- range $role := list "gateway" "router" "prefill" "decode" }}
  {{- if include "baton.isScaled" (list $ $role) }}
    {{- $entry := merge (dict "query" (include "baton.neededPods" (list $ $role))) (get $.Values $role).replicas }}
    {{- $_ := set $plan (printf "%s-%s" $name $role) $entry }}
  {{- end }}
{{- end }}
{{- if and (eq .Values.autoscaling.scaler "bundled") $plan }}
{{- $it := list . "scaler" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: {{ keys $plan | sortAlpha | toJson }}
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-scaler}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-scaler, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
data:
  plan.json: |
    {{- toPrettyJson $plan | nindent 4 }}
  scaler.py: |
    {{- .Files.Get "files/scaler.py" | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    {{- include "baton.selector" $it | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "baton.labels" $it | nindent 8 }}
      annotations:
        checksum/config: {{ print (toJson $plan) (.Files.Get "files/scaler.py") | sha256sum }}
    spec:
      {{- include "baton.pod" . | nindent 6 }}
      serviceAccountName: {{ $name }}-scaler
      containers:
        - name: scaler
          image: {{ include "baton.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, /config/scaler.py]
          args: [--plan=/config/plan.json, "--prometheus=http://{{ $name }}-prometheus:9090"]
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          {{- include "baton.container" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - name: config
          configMap: {name: {{ $name }}-scaler}
{{- end }}
