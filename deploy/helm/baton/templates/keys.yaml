{{- if not .Values.keysSecret }}
{{- $before := (lookup "v1" "Secret" .Release.Namespace (include "baton.keysSecret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (list . "keys") | nindent 2 }}
data:
  {{- range list "api-key" "admin-key" "cluster-secret" }}
  {{ . }}: {{ get $before . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
