# For `promtool test rules`. Each check lists every alert that fires at its time.
rule_files: [../../deploy/helm/baton/files/alerts.yml]
evaluation_interval: 1m
tests:
  - name: A node dies, though each router counts it
    interval: 1m
    input_series:
      - &router {series: 'baton_members{role="router", state="ready"}', values: 1x40}
      - {series: 'baton_router_nodes_lost_total{member="a", role="decode"}', values: 0x10 1x29}
      - {series: 'baton_router_nodes_lost_total{member="b", role="decode"}', values: 0x10 1x29}
    promql_expr_test:
      - expr: &firing count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="BatonNodeLost", role="decode"}', value: 1}
      - {expr: *firing, eval_time: 20m}
  - name: A process leaves the list, and another only changes its role
    interval: 1m
    input_series:
      - *router
      - {series: 'up{member="a", role="router"}', values: 1x10 stale}
      - {series: 'up{member="b", role="prefill"}', values: 1x10 stale}
      - {series: 'up{member="b", role="decode"}', values: _x11 1x28}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m}
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="BatonProcessGone", member="a"}', value: 1}
      - {expr: *firing, eval_time: 25m}
  - name: A process is frozen
    interval: 1m
    input_series:
      - *router
      - {series: 'up{member="a", role="decode"}', values: 1x10 0x29}
      - {series: 'up{job="another"}', values: 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 12m}
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - {labels: '{alertname="BatonProcessDown", member="a"}', value: 1}
  - name: Nothing is scraped
    interval: 1m
    input_series:
      - {series: 'baton_members{role="router", state="ready"}', values: 1x10 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 12m}
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - {labels: '{alertname="BatonMetricsMissing"}', value: 1}
  - name: The decode nodes go from a cluster that never had a prefill node
    interval: 1m
    input_series:
      - {series: 'baton_members{role="router", state="ready"}', values: 1x40}
      - {series: 'baton_members{role="decode", state="ready"}', values: 2x10 0x29}
      - {series: 'baton_members{role="prefill", state="ready"}', values: 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 11m}
      - expr: *firing
        eval_time: 13m
        exp_samples:
          - {labels: '{alertname="BatonRoleMissing", role="decode"}', value: 1}
  - name: A worker dies
    interval: 1m
    input_series:
      - *router
      - {series: 'baton_gateway_worker_deaths_total{member="a"}', values: 0x10 1x29}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m}
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="BatonGatewayWorkerDied", member="a"}', value: 1}
  - name: Requests fail, at first only by their callers' fault
    interval: 1m
    input_series:
      - *router
      - {series: 'baton_gateway_requests_total{role="gateway", outcome="invalid_request"}', values: 0+600x40}
      - {series: 'baton_gateway_requests_total{role="gateway", outcome="unavailable"}', values: 0x10 60+60x29}
      - {series: 'baton_router_requests_total{role="router", outcome="stop"}', values: 0+60000x40}
      - {series: 'baton_router_requests_total{role="router", outcome="internal"}', values: 0x10 60+60x29}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BatonRequestsFailing", role="gateway"}', value: 1}
  - name: The queue is full
    interval: 1m
    input_series:
      - *router
      - {series: 'baton_router_refusals_total{cause="overloaded"}', values: 0x10 60+60x29}
      - {series: 'baton_router_refusals_total{cause="draining"}', values: 0+60x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="BatonOverloaded"}', value: 1}
  - name: Everything becomes slow
    interval: 1m
    input_series:
      - *router
      - {series: 'baton_router_time_to_first_token_seconds_bucket{le="5.0"}', values: 0+60x10 600x30}
      - {series: 'baton_router_time_to_first_token_seconds_bucket{le="10.0"}', values: 0+60x40}
      - {series: 'baton_router_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+60x40}
      - {series: 'baton_router_time_per_output_token_seconds_bucket{le="0.25"}', values: 0+60x10 600x30}
      - {series: 'baton_router_time_per_output_token_seconds_bucket{le="0.5"}', values: 0+60x40}
      - {series: 'baton_router_time_per_output_token_seconds_bucket{le="+Inf"}', values: 0+60x40}
      - {series: 'baton_node_stage_seconds_bucket{stage="transfer", le="1.0"}', values: 0+60x10 600x30}
      - {series: 'baton_node_stage_seconds_bucket{stage="transfer", le="2.5"}', values: 0+60x40}
      - {series: 'baton_node_stage_seconds_bucket{stage="transfer", le="+Inf"}', values: 0+60x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="BatonFirstTokenSlow"}', value: 1}
          - {labels: '{alertname="BatonTokensSlow"}', value: 1}
          - {labels: '{alertname="BatonTransferSlow"}', value: 1}
  - name: One burst of failovers, and then no end of them
    interval: 1m
    input_series:
      - *router
      - {series: 'baton_router_failovers_total', values: 0 50x9 60+60x29}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="BatonFailoversContinue"}', value: 1}
  - name: One node retracts often, and another seldom
    interval: 1m
    input_series:
      - *router
      - {series: 'baton_node_retractions_total{member="a"}', values: 0x10 60+60x29}
      - {series: 'baton_node_retractions_total{member="b"}', values: 0+1x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="BatonPagesShort", member="a"}', value: 1}
  - name: The store fails
    interval: 1m
    input_series:
      - *router
      - {series: 'baton_node_cache_misses_total{tier="store", cause="io"}', values: 0x10 60+60x29}
      - {series: 'baton_node_cache_misses_total{tier="store", cause="absent"}', values: 0+60x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="BatonStoreFailing", cause="io"}', value: 1}
  - name: Nodes are paused on purpose, and one cannot catch up
    interval: 1m
    input_series:
      - *router
      - {series: 'baton_members{role="decode", state="ready"}', values: 2x5 0x34}
      - {series: 'baton_router_paused', values: 0x5 1x34}
      - {series: 'baton_node_model_trouble{member="a"}', values: 0x10 1x29}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m}
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="BatonNodeBehind", member="a"}', value: 1}
  - name: The planner wants another split, and then more nodes
    interval: 1m
    input_series:
      - {series: 'baton_members{role="prefill", state="ready"}', values: 2x40}
      - {series: 'baton_members{role="decode", state="ready"}', values: 2x40}
      - {series: 'baton_planner_wanted_nodes{role="prefill"}', values: 3x40}
      - {series: 'baton_planner_wanted_nodes{role="decode"}', values: 1x10 2x29}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="BatonTooFewNodes"}', value: 1}
