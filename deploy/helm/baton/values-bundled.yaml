# Monitoring and autoscaling that need nothing of the cluster. deploy/up uses this.
monitoring:
  bundled: true
autoscaling:
  scaler: bundled
