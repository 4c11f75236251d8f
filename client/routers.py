"""The changing set of routers, and the choice among them."""

import asyncio
from collections.abc import Iterable

import xxhash

from baton.client.link import RouterLink
from baton.cluster.errors import RequestError
from baton.cluster.tls import MutualTls


class Routers:
    def __init__(self, api_key: str | None, tls: MutualTls | None) -> None:
        self._api_key = api_key
        self._tls = tls
        self._listed: set[str] = set()
        self._links: dict[RouterLink, asyncio.Task[None]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()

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
        return max(
            open_links, key=lambda link: xxhash.xxh3_64_intdigest(f"{link.address} {rid}".encode()), default=None
        )

    async def wait_for(self, rid: str) -> RouterLink:
        while (link := self.choose(rid)) is None:
            self._changed.clear()
            await self._changed.wait()
        return link

    async def close(self) -> None:
        for link in list(self._links):
            self._drop(link)
        await asyncio.gather(*self._closing, return_exceptions=True)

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
