apiVersion: 1
providers:
  - name: baton
    folder: Baton
    type: file
    options: {path: /files/dashboards}
