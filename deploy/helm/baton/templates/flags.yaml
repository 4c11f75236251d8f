apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list . "flags") | nindent 2 }}
data:
  flags.json: |
    {{- include "baton.flags" . | nindent 4 }}
