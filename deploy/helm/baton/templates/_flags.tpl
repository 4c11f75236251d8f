{{/* The --config file that all roles share. */}}
{{- define "baton.flags" -}}
{{- $name := include "baton.name" . }}
{{- $etcd := .Values.etcd.external }}
{{- $urls := $etcd.urls }}
{{- if not $urls }}
{{- range until 3 }}{{ $urls = append $urls (printf "http://%s-etcd-%d.%s-etcd:2379" $name . $name) }}{{ end }}
{{- end }}
{{- $flags := dict "etcd" (join "," $urls) "cluster" $name }}
{{- /* Releases of one name in two namespaces may share an outside etcd. */}}
{{- if $etcd.urls }}{{ $_ := set $flags "cluster" (printf "%s.%s" $name .Release.Namespace) }}{{ end }}
{{- if $etcd.tlsSecret }}{{ $_ := set $flags "etcd-ca" "/etcd-tls/ca.crt" }}{{ end }}
{{- if $etcd.clientCertificate }}
{{- $_ := merge $flags (dict "etcd-cert" "/etcd-tls/tls.crt" "etcd-key" "/etcd-tls/tls.key") }}
{{- end }}
{{- if .Values.tls.secret }}
{{- $_ := merge $flags (dict "tls-ca" "/tls/ca.crt" "tls-cert" "/tls/tls.crt" "tls-key" "/tls/tls.key") }}
{{- $_ := set $flags "tls-server-name" .Values.tls.serverName }}
{{- end }}
{{- range $flag, $value := .Values.flags }}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $flags $flag $value }}{{ end }}
{{- end }}
{{- toPrettyJson $flags }}
{{- end }}
