"""A TCP relay on loopback that can damage what a server sends back."""

import socket
import threading
from contextlib import suppress

from baton.cluster.addresses import join_address, split_address


class Relay:
    """Applies `damage(bytes) -> bytes` to the first large read, once. With None, it only relays."""

    def __init__(self, target, damage, larger_than=4096, listen_on=("127.0.0.1", 0)):
        self.damaged = False
        self._target, self._damage, self._larger_than = split_address(target), damage, larger_than
        self._listener = socket.create_server(listen_on)
        self.address = join_address(*self._listener.getsockname())
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            client = self._listener.accept()[0]
            try:
                server = socket.create_connection(self._target)
            except ConnectionRefusedError:
                client.close()
                continue
            threading.Thread(target=self._pump, args=(client, server, False), daemon=True).start()
            threading.Thread(target=self._pump, args=(server, client, True), daemon=True).start()

    def _pump(self, source, target, may_damage):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if may_damage and self._damage and not self.damaged and len(data) > self._larger_than:
                    self.damaged, data = True, self._damage(data)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def flip_a_bit(data):
    return data[:-100] + bytes([data[-100] ^ 1]) + data[-99:]


def drop_a_byte(data):
    return data[:-100] + data[-99:]
