"""Baton: an LLM serving cluster that hands prompts from prefill nodes to decode nodes."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["Admin", "AsyncAdmin", "AsyncBaton", "Baton", "Reply", "RequestError", "Server", "StartError", "serve"]

# Each name is imported on first use, so that `import baton` costs nothing.
_HOMES = {
    "Admin": "client.sync",
    "AsyncAdmin": "client.admin",
    "AsyncBaton": "client.aio",
    "Baton": "client.sync",
    "Reply": "client.reply",
    "RequestError": "cluster.errors",
    "Server": "cli.serve",
    "StartError": "cluster.errors",
    "serve": "cli.serve",
}

if TYPE_CHECKING:
    from baton.cli.serve import Server, serve
    from baton.client.admin import AsyncAdmin
    from baton.client.aio import AsyncBaton
    from baton.client.reply import Reply
    from baton.client.sync import Admin, Baton
    from baton.cluster.errors import RequestError, StartError
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'baton' has no attribute {name!r}")
        return getattr(importlib.import_module(f"baton.{_HOMES[name]}"), name)
