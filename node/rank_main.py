"""The entry point of a rank other than 0."""

import logging
import os
import signal
import threading
import time

import msgspec

from baton.cluster.errors import StartError
from baton.cluster.logs import setup_logging
from baton.node.child_setup import begin_child, importing_torch
from baton.node.launch import RankLaunch
from baton.node.rank_processes import WATCH_INTERVAL_S

log = logging.getLogger(__name__)


def main() -> None:
    launch = msgspec.json.decode(begin_child(), type=RankLaunch)
    setup_logging(f"{launch.node_id} rank {launch.rank}", launch.settings.log_level, launch.settings.log_format)
    threading.excepthook = lambda failure: _end(failure.exc_value)  # or rank 0 would wait for that thread for ever
    with importing_torch():
        from baton.bootstrap.shared_memory import NodeMemory
        from baton.engine.parallel.other_rank import follow
        from baton.engine.parallel.peers import meet_as_other, on_own_device

    try:
        settings, memory = on_own_device(launch.settings, launch.rank), NodeMemory(shared=False)
        peers = meet_as_other(settings, launch.node_id, launch.rank, launch.meeting)
        follow(settings, peers, memory.allocate_pool, memory.discard_pool)
    except StartError as error:
        os.write(launch.refusals_fd, f"rank {launch.rank}: {error}\n".encode())
        signal.pause()
    except BaseException as error:
        _end(error)


def _end(error: BaseException | None) -> None:
    if isinstance(error, ConnectionError):
        time.sleep(2 * WATCH_INTERVAL_S)  # if the node is ending, this process is killed meanwhile
        log.error("rank 0 is out of reach: %s", error)
    else:
        log.critical("the rank failed", exc_info=error)
    os._exit(1)  # an orderly exit would wait for threads that may be stuck on the device


if __name__ == "__main__":
    main()
