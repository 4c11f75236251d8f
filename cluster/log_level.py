"""The level of a running process's log."""

import logging

from baton.cluster.logs import CHATTY_LIBRARIES


def set_log_level(level: str) -> None:
    logging.root.setLevel(level.upper())
    for library in CHATTY_LIBRARIES:
        logging.getLogger(library).setLevel(max(logging.WARNING, logging.root.level))


def log_level() -> str:
    return logging.getLevelName(logging.root.level).lower()
