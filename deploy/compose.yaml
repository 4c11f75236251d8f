# Baton on one machine, with Prometheus and Grafana: docker compose -f deploy/compose.yaml up --build
name: baton

services:
  # One container, so that the nodes hand pages over through shared memory.
  baton:
    image: baton:cpu
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [up, --host=0.0.0.0, --advertise-host=baton]
    environment:
      BATON_MODEL: ${BATON_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      # These are passed on if they are set.
      BATON_PREFILL:
      BATON_DECODE:
      BATON_API_KEY:
      BATON_ADMIN_KEY:
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    volumes: ["cache:/cache"]
    tmpfs: ["/tmp:exec,mode=1777"]
    shm_size: 1gb
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8000/ready', trust_env=False).raise_for_status()"]
      interval: 10s
      start_period: 30m

  prometheus:
    image: prom/prometheus:v3.5.0
    configs: [{source: prometheus, target: /etc/prometheus/prometheus.yml}]
    volumes: ["./helm/baton/files:/files:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./helm/baton/files/grafana-datasource.yml:/etc/grafana/provisioning/datasources/baton.yml:ro
      - ./helm/baton/files/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/baton.yml:ro
      - ./helm/baton/files:/files:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

configs:
  prometheus:
    content: |
      global: {scrape_interval: 5s, evaluation_interval: 10s}
      rule_files: [/files/alerts*.yml]
      scrape_configs:
        - job_name: baton
          honor_labels: true
          http_sd_configs:
            - url: http://baton:8000/metrics/targets
              refresh_interval: 5s
              authorization:
                type: Bearer
                credentials: |-
                  ${BATON_API_KEY:-none}

volumes:
  cache:
  prometheus:
