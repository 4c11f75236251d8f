"""The entry point of a node's engine process."""

import faulthandler
import gc
import logging
import os
import signal
import sys

import msgspec
import zmq

from baton.cluster.errors import StartError
from baton.cluster.logs import setup_logging
from baton.cluster.process import follow_parent
from baton.node.launch import Launch
from baton.proto.node_pb2 import EngineReport


def main() -> None:
    follow_parent()
    # The server decides when this process ends, also when a signal goes to the whole group.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    launch = msgspec.json.decode(sys.stdin.buffer.read(), type=Launch)
    setup_logging(f"{launch.node_id} engine", launch.settings.log_level, launch.settings.log_format)

    context = zmq.Context()
    # Neither process may block on the other. What can queue up is bounded by the jobs that routers have open.
    context.setsockopt(zmq.SNDHWM, 0)
    commands, reports = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    commands.connect(launch.commands)
    reports.connect(launch.reports)

    def report(message: EngineReport) -> None:
        reports.send(message.SerializeToString())

    # The greeting proves both sockets, so the server can remove their files before the slow part begins.
    commands.recv()
    report(EngineReport(progress="importing torch"))
    # In 16 bits on a CPU, oneDNN and torch each keep a kernel for every row count, by default up to 1,024 of them.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    # Compute threads spin through the gap between two kernels and no longer. By default they spin for milliseconds,
    # which on a busy machine keeps the thread that they wait for off its core.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    gc.disable()  # the imports make no garbage worth the search
    from baton.node.engine_loop import run_engine

    gc.freeze()
    gc.enable()
    try:
        run_engine(launch, commands.recv, report)
    except StartError as error:
        report(EngineReport(start_error=str(error)))
        signal.pause()
    except BaseException:
        logging.getLogger(__name__).critical("the engine failed", exc_info=True)
        os._exit(1)  # an orderly exit would wait for threads that may be stuck on the device


if __name__ == "__main__":
    main()
