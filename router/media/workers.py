"""The router's side of its workers. They start when first needed, and one that is interrupted is killed."""

import asyncio
import os
import socket
import sys
from subprocess import DEVNULL

import msgspec

from baton.cluster.process import spawn
from baton.router.media.worker import LENGTH_BYTES, Encoded, File, Setup, frame

# --media-workers counts cores.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class _Worker:
    def __init__(self, setup: Setup) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            arguments = str(theirs.fileno()), msgspec.json.encode(setup).decode()
            argv = [sys.executable, "-P", "-m", "baton.router.media.worker", *arguments]
            self.process = spawn(argv, stdin=DEVNULL, pass_fds=[theirs.fileno()], env=os.environ | ONE_THREAD)

    async def encode(self, file: File) -> Encoded:
        await asyncio.get_running_loop().sock_sendall(self._socket, frame(file))
        length = int.from_bytes(await self._read(LENGTH_BYTES))
        return msgspec.msgpack.decode(await self._read(length), type=Encoded)

    def kill(self) -> None:
        self.process.kill()
        self._socket.close()
        asyncio.get_running_loop().run_in_executor(None, self.process.wait)

    async def _read(self, length: int) -> bytearray:
        rest = memoryview(data := bytearray(length))
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._socket, rest)):
                raise ConnectionError("the media worker has ended")
            rest = rest[count:]
        return data


class Workers:
    """As many as there are calls at once."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._idle: list[_Worker] = []

    async def encode(self, file: File) -> Encoded:
        worker = self._take()
        try:
            encoded = await worker.encode(file)
        except BaseException:
            worker.kill()
            raise
        self._idle.append(worker)
        return encoded

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()

    def _take(self) -> _Worker:
        while self._idle:
            if (worker := self._idle.pop()).process.poll() is None:
                return worker
            worker.kill()
        return _Worker(self._setup)
