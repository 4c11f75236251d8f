"""Scales Deployments from Prometheus, for a cluster that has no custom metrics API.

The plan gives each Deployment a min, a max and a query. The queries hold the smoothing, so this keeps no state.
"""

import argparse
import json
import logging
import os
import ssl
import time
from pathlib import Path
from typing import Any

import httpx

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
INTERVAL_S = 10.0

log = logging.getLogger("scaler")


def needed_pods(prometheus: httpx.Client, query: str) -> int | None:
    try:
        result = prometheus.get("/api/v1/query", params={"query": query}).raise_for_status().json()["data"]["result"]
    except httpx.HTTPError as error:
        log.warning("cannot ask Prometheus: %s", error)
        return None
    return int(float(result[0]["value"][1])) if result else None


def scale(deployments: httpx.Client, name: str, needed: int | None, least: int, most: int) -> None:
    """With no figure, the count only moves into its bounds. It falls one pod at a time, so each drain has peers."""
    current = deployments.get(f"{name}/scale").raise_for_status().json()["spec"].get("replicas", 0)
    wanted = min(most, max(least, current if needed is None else max(needed, current - 1)))
    # As with a HorizontalPodAutoscaler, an operator stops a role by scaling it to 0.
    if current not in (0, wanted):
        patch, kind = {"spec": {"replicas": wanted}}, {"content-type": "application/merge-patch+json"}
        deployments.patch(f"{name}/scale", json=patch, headers=kind).raise_for_status()
        log.info("scaled %s from %d to %d", name, current, wanted)


def open_deployments(account: Path) -> httpx.Client:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    path = f"/apis/apps/v1/namespaces/{(account / 'namespace').read_text()}/deployments/"
    return httpx.Client(
        base_url=httpx.URL(scheme="https", host=host, port=port, path=path),
        headers={"authorization": f"Bearer {(account / 'token').read_text()}"},
        verify=ssl.create_default_context(cafile=account / "ca.crt"),
        trust_env=False,
    )


def scale_all(plan: dict[str, Any], prometheus_url: str, account: Path) -> None:
    # Opened each time, since the token is rotated.
    with open_deployments(account) as deployments, httpx.Client(base_url=prometheus_url, trust_env=False) as prometheus:
        for name, entry in plan.items():
            try:
                scale(deployments, name, needed_pods(prometheus, entry["query"]), entry["min"], entry["max"])
            except httpx.HTTPError as error:
                log.warning("cannot scale %s: %s", name, error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", type=Path, required=True)
    parser.add_argument("--prometheus", required=True)
    parser.add_argument("--account", type=Path, default=ACCOUNT)
    flags = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    plan = json.loads(flags.plan.read_text())
    while True:
        scale_all(plan, flags.prometheus, flags.account)
        time.sleep(INTERVAL_S)


if __name__ == "__main__":
    main()
