{{/* What every pod has. Service links would set variables such as BATON_PORT. */}}
{{- define "baton.pod" -}}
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
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "baton.container" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Where a component's pods run: (list $ COMPONENT). */}}
{{- define "baton.placement" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      {{- include "baton.selector" . | nindent 6 }}
{{- range $key, $value := pick (get (first .).Values (last .)) "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
{{- if $value }}
{{ toYaml (dict $key $value) }}
{{- end }}
{{- end }}
{{- end }}

{{/* The source of modelCache's or kvStore's volume: (list $ NAME VALUES). */}}
{{- define "baton.volume" -}}
{{- $volume := last . }}
{{- if or $volume.existingClaim $volume.storageClass -}}
persistentVolumeClaim:
  claimName: {{ $volume.existingClaim | default (printf "%s-%s" (include "baton.name" (first .)) (index . 1)) | quote }}
{{- else -}}
emptyDir: {sizeLimit: {{ $volume.size }}}
{{- end }}
{{- end }}

{{/* A variable from a Secret: (list VARIABLE SECRET KEY). */}}
{{- define "baton.secretEnv" -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ last . }}}
{{- end }}
