{{- /* Refuses what the schema cannot, or could not explain. */}}
{{- $owned := dict
  "keysSecret" (list "api-key" "admin-key" "cluster-secret")
  "tls" (list "tls-ca" "tls-cert" "tls-key" "tls-server-name")
  "etcd.external" (list "etcd" "etcd-ca" "etcd-cert" "etcd-key" "etcd-user" "etcd-password")
  "kvStore" (list "kv-store")
  "model" (list "model")
  "each role's replicas" (list "prefill" "decode" "routers" "no-restart" "dp-size")
  "tp-size in that role's flags" (list "prefill-tp-size" "decode-tp-size")
  "a machine with all of a node's GPUs, since a node is one pod" (list "nnodes" "node-rank" "dist-init-addr")
  "an Ingress or a load balancer for HTTPS" (list "ssl-certfile" "ssl-keyfile")
  "the chart's own value" (list "config" "cluster" "advertise-host" "port" "grpc-port" "node-port" "bootstrap-port" "metrics-port")
}}
{{- range $role := list "gateway" "router" "prefill" "decode" }}
  {{- $values := get $.Values $role }}
  {{- range $instead, $flags := $owned }}
    {{- range $flags }}
      {{- if or (hasKey $.Values.flags .) (hasKey $values.flags .) }}
        {{- fail (printf "flags cannot hold %s; use %s" . $instead) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- $min := int $values.replicas.min }}
  {{- if gt $min (int $values.replicas.max) }}{{ fail (printf "%s.replicas.min is above its max" $role) }}{{ end }}
  {{- if and (not $min) (or (int $values.replicas.max) (has $role (list "gateway" "router"))) }}
    {{- fail (printf "%s.replicas.min must be at least 1; only a kind of node can be left out, with a max of 0" $role) }}
  {{- end }}
{{- end }}
{{- if not (add .Values.prefill.replicas.max .Values.decode.replicas.max) }}
  {{- fail "with prefill.replicas.max and decode.replicas.max at 0 there would be no node" }}
{{- end }}
{{- if and (eq .Values.autoscaling.scaler "bundled") (not .Values.monitoring.bundled) }}
  {{- fail "autoscaling.scaler: bundled needs monitoring.bundled" }}
{{- end }}
{{- with .Values.etcd.external }}
  {{- if and (or .tlsSecret .userSecret) (not .urls) }}{{ fail "etcd.external's Secrets need etcd.external.urls" }}{{ end }}
  {{- if and .clientCertificate (not .tlsSecret) }}{{ fail "etcd.external.clientCertificate needs its tlsSecret" }}{{ end }}
{{- end }}
