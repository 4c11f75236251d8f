"""The changing set of routers, and the choice among them."""

import asyncio
from collections.abc import Container, Iterable

import xxhash

from baton.client.link import RouterLink
from baton.cluster.errors import RequestError
from baton.cluster.tls import MutualTls
from baton.proto import inference_pb2 as pb


class Routers:
    def __init__(self, api_key: str | None, tls: MutualTls | None) -> None:
        self._api_key = api_key
        self._tls = tls
        self._listed: set[str] = set()
        self._links: dict[RouterLink, asyncio.Task[None]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._closed = False

    def update(self, addresses: Iterable[str]) -> None:
        self._listed = set(addresses)
        for address in self._listed - {link.address for link in self._links}:
            link = RouterLink(address, self._review, self._api_key, self._tls)
            self._links[link] = asyncio.create_task(link.run())
        self._review()

    def connected(self) -> list[RouterLink]:
        """Those that take requests come first."""
        return sorted((link for link in self._links if link.connected), key=lambda link: link.draining)

    def refusal(self) -> RequestError | None:
        return next((link.refusal for link in self._links if link.refusal), None)

    def choose(self, rid: str) -> RouterLink | None:
        """By rendezvous hash, so that every client sends equal rids to the same router, which refuses the second."""
        open_links = (link for link in self._links if link.connected and not link.draining)
        return max(open_links, key=lambda link: _weight(link, rid), default=None)

    async def next_for(self, session_id: str, asked: Container[RouterLink]) -> RouterLink | None:
        """The likeliest holder of a session among the routers not yet asked. It waits only for first dials."""
        while True:
            links = [link for link in self._links if link.dialling or (link.connected and not link.draining)]
            link = max(
                (link for link in links if link not in asked), key=lambda x: _weight(x, session_id), default=None
            )
            if link is None or link.connected:
                return link
            await self._change()

    async def dialled(self) -> list[RouterLink]:
        """As `connected`, but while there are none it waits for first dials."""
        while not (links := self.connected()) and any(link.dialling for link in self._links):
            await self._change()
        return links

    async def wait_for(self, rid: str) -> RouterLink:
        while (link := self.choose(rid)) is None:
            if self._closed:
                raise closed_error()
            await self._change()
        return link

    async def close(self) -> None:
        self._closed = True
        for link in list(self._links):
            self._drop(link)
        self._changed.set()
        await asyncio.gather(*self._closing, return_exceptions=True)

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _review(self) -> None:
        # A live stream is better evidence than the list, which etcd may have lost.
        for link in [link for link in self._links if not link.connected and link.address not in self._listed]:
            self._drop(link)
        self._changed.set()

    def _drop(self, link: RouterLink) -> None:
        task = self._links.pop(link)
        task.cancel()
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)


def closed_error() -> RequestError:
    return RequestError("The client is closed.", code=pb.ERROR_CODE_UNAVAILABLE)


def _weight(link: RouterLink, key: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{link.address} {key}".encode())
