{{/* The prefix of every object's name. It leaves room for a StatefulSet's suffixes. */}}
{{- define "baton.name" -}}
{{- $name := ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) }}
{{- if gt (len $name) 46 }}{{ fail (printf "the name %s is longer than 46 characters; shorten the release's" $name) }}{{ end }}
{{- $name }}
{{- end }}

{{- define "baton.image" -}}
{{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
{{- end }}

{{- define "baton.keysSecret" -}}
{{ .Values.keysSecret | default (printf "%s-keys" (include "baton.name" .)) }}
{{- end }}

{{/* This and the next two take (list $ COMPONENT). */}}
{{- define "baton.labels" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "baton.metadata" -}}
name: {{ include "baton.name" (first .) }}-{{ last . }}
labels:
  {{- include "baton.labels" . | nindent 2 }}
{{- end }}

{{- define "baton.selector" -}}
matchLabels:
  {{- include "baton.labels" . | nindent 2 }}
{{- end }}

{{/* Selects several components: (list $ COMPONENT...). */}}
{{- define "baton.anyOf" -}}
matchLabels:
  app.kubernetes.io/name: baton
  app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [{{ rest . | join ", " }}]}
{{- end }}

{{/* A flag's value for one role, or nothing: (list $ ROLE FLAG). */}}
{{- define "baton.flag" -}}
{{- $values := (first .).Values }}
{{- get (get $values (index . 1)).flags (last .) | default (get $values.flags (last .)) | default "" }}
{{- end }}

{{/* Nothing unless the role is autoscaled: (list $ ROLE). */}}
{{- define "baton.isScaled" -}}
{{- $values := (first .).Values }}
{{- $replicas := (get $values (last .)).replicas }}
{{- if and (ne $values.autoscaling.scaler "none") (gt (int $replicas.max) (int $replicas.min)) }}true{{ end }}
{{- end }}

{{/* Nothing unless the planner says how many pods the role needs: (list $ ROLE). */}}
{{- define "baton.isPlanned" -}}
{{- if has (last .) (list "prefill" "decode") }}{{ include "baton.flag" (list (first .) "router" "auto-roles") }}{{ end }}
{{- end }}
