{{- range $role := list "gateway" "router" "prefill" "decode" }}
{{- $values := get $.Values $role }}
{{- $it := list $ $role }}
{{- $volumes := include "baton.volumes" $it | fromYaml }}
{{- $hasService := has $role (list "gateway" "router") }}
{{- if int $values.replicas.max }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
spec:
  {{- if not (include "baton.isScaled" $it) }}
  replicas: {{ $values.replicas.min }}
  {{- end }}
  progressDeadlineSeconds: {{ add $values.startupSeconds $values.drainSeconds 600 }}
  strategy:
    rollingUpdate: {maxSurge: {{ ternary 1 0 $values.surge }}, maxUnavailable: {{ ternary 0 1 $values.surge }}}
  selector:
    {{- include "baton.selector" $it | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "baton.labels" $it | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/flags" (include "baton.flags" $ | sha256sum)) $.Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "baton.pod" $ | nindent 6 }}
      {{- include "baton.placement" $it | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $values.drainSeconds (ternary 5 0 $hasService) }}
      containers:
        - name: {{ $role }}
          image: {{ include "baton.image" $ }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [baton]
          args:
            {{- include "baton.args" $it | nindent 12 }}
          env:
            {{- include "baton.env" $it | nindent 12 }}
          ports:
            {{- include "baton.ports" $it | nindent 12 }}
          {{- include "baton.probes" $it | nindent 10 }}
          {{- if $hasService }}
          lifecycle:
            # A drain refuses new calls, so the Service must have stopped sending them.
            preStop:
              exec: {command: [sleep, "5"]}
          {{- end }}
          resources:
            {{- include "baton.resources" $it | nindent 12 }}
          {{- include "baton.container" $ | nindent 10 }}
          volumeMounts:
            {{- range $path, $_ := $volumes }}
            - {name: {{ base $path }}, mountPath: {{ $path }}}
            {{- end }}
            {{- with $.Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- range $path, $source := $volumes }}
        - name: {{ base $path }}
          {{- toYaml $source | nindent 10 }}
        {{- end }}
        {{- with $.Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
