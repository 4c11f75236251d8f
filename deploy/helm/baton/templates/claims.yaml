{{- $volumes := dict "model-cache" .Values.modelCache }}
{{- if .Values.kvStore.enabled }}{{ $_ := set $volumes "kv-store" .Values.kvStore }}{{ end }}
{{- range $name, $volume := $volumes }}
{{- if and $volume.storageClass (not $volume.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "baton.metadata" (list $ $name) | nindent 2 }}
spec:
  accessModes: [ReadWriteMany]
  storageClassName: {{ quote $volume.storageClass }}
  resources:
    requests: {storage: {{ $volume.size }}}
{{- end }}
{{- end }}
