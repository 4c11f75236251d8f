"""Logs: one line a record on stderr, with the name of the process, since a cluster's parts share a terminal."""

import logging

# These log every request, or every frame, at the levels that we use for rare events.
CHATTY_LIBRARIES = ("asyncio", "filelock", "grpc", "httpcore", "httpcore2", "httpx", "httpx2")


def setup_logging(name: str, level: str) -> None:
    logging.basicConfig(
        level=level.upper(),
        format=f"%(asctime)s.%(msecs)03d %(levelname)s [{name} %(process)d] %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        force=True,
    )
    for library in CHATTY_LIBRARIES:
        logging.getLogger(library).setLevel(max(logging.WARNING, logging.root.level))
