apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list . "gateway") | nindent 2 }}
  {{- with .Values.gateway.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector:
    {{- include "baton.labels" (list . "gateway") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For gRPC callers. Gateways find the routers through etcd.
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list . "router") | nindent 2 }}
spec:
  selector:
    {{- include "baton.labels" (list . "router") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
