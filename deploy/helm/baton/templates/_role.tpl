{{/* The parts of a gateway's, router's or node's container. Each takes (list $ ROLE). */}}

{{- define "baton.args" -}}
{{- $ := first . }}{{ $role := last . -}}
- {{ $role }}
{{- if ne $role "gateway" }}
- {{ quote $.Values.model }}
{{- end }}
- --config=/config/flags.json
- --advertise-host=$(POD_IP)
{{- if eq $role "gateway" }}
- --port=8000
{{- else if eq $role "router" }}
- --grpc-port=50051
- --metrics-port=9100
{{- if not (int $.Values.decode.replicas.max) }}
- --decode=0
{{- end }}
{{- else }}
- --node-port=50052
- --bootstrap-port=8998
- --metrics-port=9100
{{- if $.Values.kvStore.enabled }}
- --kv-store=/kv-store
{{- end }}
{{- end }}
{{- range $flag, $value := (get $.Values $role).flags }}
{{- if kindIs "bool" $value }}
- --{{ $flag }}
{{- else }}
- {{ printf "--%s=%s" $flag (ternary (toString $value) (toJson $value) (kindIs "string" $value)) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "baton.ports" -}}
{{- if eq (last .) "gateway" -}}
- {name: http, containerPort: 8000}
{{- else if eq (last .) "router" -}}
- {name: grpc, containerPort: 50051}
- {name: http, containerPort: 9100}
{{- else -}}
- {name: grpc, containerPort: 50052}
- {name: kv, containerPort: 8998}
- {name: http, containerPort: 9100}
{{- end }}
{{- end }}

{{- define "baton.env" -}}
{{- $ := first . }}{{ $role := last . }}{{ $keys := include "baton.keysSecret" $ -}}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
- {name: HOME, value: /tmp}
- {name: XDG_CACHE_HOME, value: /cache}
- {name: HF_HOME, value: /cache/huggingface}
- {name: NUMBA_CACHE_DIR, value: /cache/numba}
- {name: TRITON_CACHE_DIR, value: /cache/triton}
- {name: OPENBLAS_NUM_THREADS, value: "1"}
- {name: TOKENIZERS_PARALLELISM, value: "false"}
{{- if has $role (list "gateway" "router") }}
{{ include "baton.secretEnv" (list "BATON_API_KEY" $keys "api-key") }}
{{ include "baton.secretEnv" (list "BATON_ADMIN_KEY" $keys "admin-key") }}
{{- end }}
{{- if ne $role "gateway" }}
{{ include "baton.secretEnv" (list "BATON_CLUSTER_SECRET" $keys "cluster-secret") }}
{{- with $.Values.modelTokenSecret }}
{{ include "baton.secretEnv" (list "HF_TOKEN" . "token") }}
{{- end }}
{{- end }}
{{- with $.Values.etcd.external.userSecret }}
{{ include "baton.secretEnv" (list "BATON_ETCD_USER" . "username") }}
{{ include "baton.secretEnv" (list "BATON_ETCD_PASSWORD" . "password") }}
{{- end }}
{{- with $.Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/*
Only a node's start waits for /ready, since the others' /ready depends on the nodes. A gateway stays in its Service
without them: it holds requests until one comes, and it serves the status page and /metrics/targets.
*/}}
{{- define "baton.probes" -}}
{{- $role := last . -}}
startupProbe:
  httpGet: {path: {{ ternary "/ready" "/health" (has $role (list "prefill" "decode")) }}, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div (get (first .).Values $role).startupSeconds 2 }}
readinessProbe:
  httpGet: {path: {{ ternary "/health" "/ready" (eq $role "gateway") }}, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 2
livenessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* A node that asks for GPUs gets at least one for each rank. */}}
{{- define "baton.resources" -}}
{{- $ := first . }}{{ $role := last . }}
{{- $resources := deepCopy (get $.Values $role).resources }}
{{- if has $role (list "prefill" "decode") }}
{{- $ranks := 1 }}
{{- range list "tp-size" "pp-size" }}{{ $ranks = mul $ranks (include "baton.flag" (list $ $role .) | default 1) }}{{ end }}
{{- range $amounts := pick $resources "requests" "limits" }}
{{- with get $amounts "nvidia.com/gpu" }}{{ $_ := set $amounts "nvidia.com/gpu" (max . $ranks) }}{{ end }}
{{- end }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{/* Volumes by the path at which they are mounted. */}}
{{- define "baton.volumes" -}}
{{- $ := first . }}{{ $role := last . -}}
/tmp:
  emptyDir: {}
/config:
  configMap: {name: {{ include "baton.name" $ }}-flags}
{{- if ne $role "gateway" }}
/cache:
  {{- include "baton.volume" (list $ "model-cache" $.Values.modelCache) | nindent 2 }}
{{- end }}
{{- if has $role (list "prefill" "decode") }}
/dev/shm:
  emptyDir: {medium: Memory, sizeLimit: {{ (get $.Values $role).sharedMemory }}}
{{- if $.Values.kvStore.enabled }}
/kv-store:
  {{- include "baton.volume" (list $ "kv-store" $.Values.kvStore) | nindent 2 }}
{{- end }}
{{- end }}
{{- with $.Values.tls.secret }}
/tls:
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- with $.Values.etcd.external.tlsSecret }}
/etcd-tls:
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- end }}
