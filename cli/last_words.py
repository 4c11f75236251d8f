"""The one line that says why a command failed.

A part that `baton up` started sends it down a pipe, so that eight nodes that fail alike make one line, not eight.
"""

import os
import sys
from collections.abc import Callable

PIPE_VARIABLE = "_BATON_ERROR_FD"
MAX_LINE_BYTES = 4096  # fits any pipe, so the write never blocks


def take_reporter() -> Callable[[str], None]:
    pipe = os.environ.pop(PIPE_VARIABLE, None)

    def report(message: str) -> None:
        line = " ".join(message.splitlines())
        if pipe is None:
            print(f"baton: {line}", file=sys.stderr, flush=True)
        else:
            os.write(int(pipe), line.encode(errors="replace")[:MAX_LINE_BYTES])

    return report
