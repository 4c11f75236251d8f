# Made by deploy/render; change the chart, not this. docs/deployment.md says how to make the Secret baton-keys.
---
# Source: baton/templates/operator.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton-dashboards
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: dashboards
    grafana_dashboard: "1"
data:
---
# Source: baton/templates/operator.yaml
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: baton
  labels:
    app.kubernetes.io/component: monitoring
    app.kubernetes.io/instance: baton
    app.kubernetes.io/name: baton
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [gateway, router, prefill, decode]}
  podMetricsEndpoints:
    - port: http
      interval: 10s
      honorLabels: true
      # The labels of /metrics/targets, and the Service that an autoscaler asks for the planner's counts.
      relabelings:
        - {targetLabel: job, replacement: baton}
        - {targetLabel: member, sourceLabels: [__meta_kubernetes_pod_name]}
        - {targetLabel: role, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
        - {targetLabel: service, sourceLabels: [role], regex: router, replacement: baton-router}
