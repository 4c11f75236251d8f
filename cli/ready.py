"""How `baton up` tells the script that started it where the cluster is, and how to connect."""

import json
import os
from collections.abc import Callable
from typing import TypedDict

READY_VARIABLE = "_BATON_READY_FD"


class Ready(TypedDict):
    url: str
    grpc_addresses: list[str]
    # Of the cluster's flags, those that a client needs too, wherever they came from.
    client_flags: dict[str, str | None]


def take_announcer() -> Callable[[Ready], None]:
    pipe = os.environ.pop(READY_VARIABLE, None)

    def announce(ready: Ready) -> None:
        if pipe is not None:
            with open(int(pipe), "w") as file:
                json.dump(ready, file)

    return announce
