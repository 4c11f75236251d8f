# Scrape with honor_labels, since baton_members and others have a role of their own. `namespace` keeps the clusters of
# one Prometheus apart, and may be missing.
groups:
  - name: baton
    rules:
      - alert: BatonNodeLost
        expr: max by (namespace, role) (increase(baton_router_nodes_lost_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.role }} node died or was cut off in the last 5 minutes.
          action: Its requests have moved on. Find "no stream to" in a router's log, then read that node's last lines.
      - alert: BatonProcessGone
        expr: >-
          count by (namespace, member) (last_over_time(up{role=~"gateway|router|prefill|decode", member!=""}[10m]))
          unless on (namespace, member) up
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.member }} has left the cluster."
          action: Expected after a rollout or scaling down. Otherwise it was killed; read its last lines.
      - alert: BatonProcessDown
        expr: max by (namespace, member) (up{role=~"gateway|router|prefill|decode", member!=""}) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.member }} is listed but cannot be scraped."
          action: Wait if it still downloads its model, restart it if it is frozen, or else open its port to Prometheus.
      - alert: BatonMetricsMissing
        expr: absent(baton_members)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway or router is being scraped.
          action: Call the gateway's /ready. If it answers, check the address and key that Prometheus discovers with.
      - alert: BatonRoleMissing
        expr: >-
          max by (namespace, role) (baton_members{state="ready"}) == 0
          and max by (namespace, role) (max_over_time(baton_members{state="ready"}[6h])) > 0
          unless on (namespace) max by (namespace) (baton_router_paused) == 1
          or max by (namespace, role) (baton_members{state="ready", role="router"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.role }} process is ready.
          action: Run `baton status`, and start one or read why it does not start.
      - alert: BatonGatewayWorkerDied
        expr: sum by (namespace, member) (increase(baton_gateway_worker_deaths_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A worker of {{ $labels.member }} died, and its open requests with it.
          action: It is replaced. Read its exit status in the gateway's log; -9 usually means too little memory.
      - alert: BatonRequestsFailing
        expr: >-
          sum by (namespace, role) (
            rate(baton_gateway_requests_total{outcome=~"internal|unavailable"}[5m])
            or rate(baton_router_requests_total{outcome=~"internal|unavailable"}[5m]))
          / sum by (namespace, role) (rate(baton_gateway_requests_total[5m]) or rate(baton_router_requests_total[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail at the {{ $labels.role }}s.
          action: Call /ready, which says what is missing, and read the errors in the routers' logs.
      - alert: BatonOverloaded
        expr: sum by (namespace) (rate(baton_router_refusals_total{cause="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue is full, and requests are refused.
          action: Add nodes of the role whose queue is long on the nodes dashboard.
      - alert: BatonFirstTokenSlow
        expr: >-
          histogram_quantile(0.9, sum by (namespace, le) (rate(baton_router_time_to_first_token_seconds_bucket[5m])))
          > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of requests wait over 5 s for their first token.
          action: See the stages on the hand-off dashboard. Queue or prefill needs prefill nodes, reservation decode nodes.
      - alert: BatonTokensSlow
        expr: >-
          histogram_quantile(0.9, sum by (namespace, le) (rate(baton_router_time_per_output_token_seconds_bucket[5m])))
          > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of replies take over 250 ms a token.
          action: Add decode nodes, or set --itl-target so that prompts do not hold up streams.
      - alert: BatonTransferSlow
        expr: >-
          histogram_quantile(0.9, sum by (namespace, le) (rate(baton_node_stage_seconds_bucket{stage="transfer"}[5m])))
          > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of hand-offs end over 1 s after their prefill.
          action: Run `baton doctor`, which measures the bandwidth between nodes.
      - alert: BatonFailoversContinue
        expr: sum by (namespace) (rate(baton_router_failovers_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep losing their nodes.
          action: Look for a node that restarts, or run `baton doctor` to find a broken link between two.
      - alert: BatonPagesShort
        expr: sum by (namespace, member) (rate(baton_node_retractions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.member }} runs out of KV pages, and computes requests again."
          action: Raise --kv-tokens, lower --max-running-requests or add decode nodes.
      - alert: BatonStoreFailing
        expr: >-
          sum by (namespace, cause) (rate(baton_node_cache_misses_total{cause=~"stuck|torn|corrupt|foreign|io"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV store keeps failing ({{ $labels.cause }}), so prompts are computed again.
          action: Check the disk and the mount behind --kv-store.
      - alert: BatonNodeBehind
        expr: max by (namespace, member) (baton_node_model_trouble) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.member }} cannot get the weights or adapters that the cluster serves."
          action: Read its trouble in `baton status`. If no node holds the weights any more, send an update.
      - alert: BatonTooFewNodes
        expr: >-
          sum by (namespace) (max by (namespace, role) (baton_planner_wanted_nodes))
          > sum by (namespace) (max by (namespace, role) (baton_members{state="ready", role=~"prefill|decode"}))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The planner needs more nodes than there are to meet the latency targets.
          action: Add nodes or raise the autoscaler's limit, or else loosen --ttft-target and --itl-target.
