"""A program that offers a buffer through NIXL, for tests to freeze and kill."""

import ctypes
import sys

from baton.bootstrap.nixl_agent import NixlAgent, Region, set_up_nixl
from baton.proto.bootstrap_pb2 import NixlBuffer

if __name__ == "__main__":
    sys.modules["torch"] = None  # NIXL would import it only to ask for its CUDA version, which takes seconds
    set_up_nixl("127.0.0.1")
    memory = ctypes.create_string_buffer(2 << 20)
    agent = NixlAgent(Region(ctypes.addressof(memory), len(memory)), receiving=True)
    offer = NixlBuffer(agent=agent.metadata(), address=ctypes.addressof(memory), half_bytes=len(memory) // 2)
    print(offer.SerializeToString().hex(), flush=True)
    sys.stdin.read()
