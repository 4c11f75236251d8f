"""The entry point of a node's engine process."""

import logging
import os
import signal

import msgspec
import zmq

from baton.cluster.errors import StartError
from baton.cluster.logs import setup_logging
from baton.node.child_setup import begin_child, importing_torch
from baton.node.launch import Launch
from baton.proto.node_pb2 import EngineReport


def main() -> None:
    launch = msgspec.json.decode(begin_child(), type=Launch)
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
    with importing_torch():
        from baton.node.engine_loop import run_engine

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
