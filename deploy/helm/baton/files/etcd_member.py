"""Starts one etcd member with etcd's own flags, whether it is new, restarted, or has lost its data.

Raft forbids a member to forget what it promised, so one with no data first has its old self removed.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

CLIENT_PORT = 2379
TIMEOUT_S = 3.0
RETRY_S = 1.0


def call(url: str, method: str, **request: Any) -> Any:
    direct = build_opener(ProxyHandler({}))
    with direct.open(f"{url}/v3/cluster/member/{method}", json.dumps(request).encode(), TIMEOUT_S) as reply:
        return json.load(reply)


def answers(url: str) -> bool:
    try:
        call(url, "list")
    except OSError:
        return False
    return True


def make_room(url: str, peer_url: str) -> None:
    """Leaves the cluster with a member at `peer_url` that has never run."""
    own = next((member for member in call(url, "list")["members"] if peer_url in member["peerURLs"]), None)
    if own and not own.get("clientURLs"):
        return
    if own:
        call(url, "remove", ID=own["ID"])
    call(url, "add", peerURLs=[peer_url])


def cluster_state(name: str, peer_urls: dict[str, str]) -> str:
    others = [f"{url.rpartition(':')[0]}:{CLIENT_PORT}" for other, url in peer_urls.items() if other != name]
    # If a cluster that does not answer knows this member, etcd itself refuses to start anew.
    while url := next(filter(answers, others), None):
        try:
            make_room(url, peer_urls[name])
            return "existing"
        except OSError as error:
            print(f"cannot join through {url} yet, which needs both other members up: {error}", flush=True)
            time.sleep(RETRY_S)
    return "new"


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--name", "--data-dir", "--initial-cluster"):
        parser.add_argument(flag, required=True)
    flags, _ = parser.parse_known_args()
    peer_urls = dict(entry.split("=") for entry in flags.initial_cluster.split(","))
    has_data = any(Path(flags.data_dir, "member/wal").glob("*.wal"))
    state = "existing" if has_data else cluster_state(flags.name, peer_urls)
    os.execvp("etcd", ["etcd", *sys.argv[1:], f"--initial-cluster-state={state}"])


if __name__ == "__main__":
    main()
