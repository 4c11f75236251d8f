"""How a node's ranks find each other: each opens three connections to rank 0."""

import socket
from typing import NamedTuple

from baton.engine.parallel.channel import Channel, Door, shut
from baton.proto.ranks_pb2 import RankHello, RankWelcome


class Lanes(NamedTuple):
    """Between rank 0 and one other. No lane waits for another."""

    orders: Channel
    calls: Channel
    pages: Channel


def await_ranks(door: Door, listener: socket.socket, size: int, store_port: int, device_type: str) -> list[Lanes]:
    """On rank 0: the lanes of ranks 1 and up. The listener is closed afterwards."""
    missing = {(rank, lane) for rank in range(1, size) for lane in Lanes._fields}

    def refusal(hello: RankHello) -> str:
        if (hello.number, hello.lane) not in missing:
            return f"rank {hello.number} is not awaited"
        if (theirs := hello.terms.get("device")) != device_type:
            return f"--device is {theirs} on this host, but {device_type} on the first"
        missing.remove((hello.number, hello.lane))
        return ""

    count = len(missing)
    arrivals = door.admit(listener, RankWelcome(port=store_port), refusal)
    channels = {(hello.number, hello.lane): channel for hello, channel in (arrivals.get() for _ in range(count))}
    shut(listener)
    return [Lanes(*(channels[rank, lane] for lane in Lanes._fields)) for rank in range(1, size)]


def reach_first_rank(door: Door, address: tuple[str, int], rank: int, device_type: str) -> tuple[Lanes, int]:
    """On any other rank: its lanes, and the port of torch's store. Rank 0 answers only once it has imported torch."""
    answers: list[tuple[Channel, RankWelcome]] = []
    while len(answers) < len(Lanes._fields):
        try:
            hello = RankHello(number=rank, lane=Lanes._fields[len(answers)], terms={"device": device_type})
            answers.append(door.knock(address, hello))
        except TimeoutError:
            continue
    return Lanes(*(channel for channel, _ in answers)), answers[0][1].port
