"""Where a prompt's pages are: by what the nodes have announced, and by what this router has just placed."""

from collections.abc import Collection, Iterable, Sequence
from itertools import count, islice

from baton.proto.cluster_pb2 import STATE_READY
from baton.proto.node_pb2 import CacheEvents
from baton.router.node_view import NodeView
from baton.router.page_index import MAX_KEYS, Match, PageIndex
from baton.router.promises import Promises

# Of the nodes that hold some of a prompt, so many with the longest prefixes are looked at.
MAX_HOLDERS = 8


class Prefixes:
    """What the nodes hold of one prompt of `length` tokens. By itself: nothing."""

    def __init__(self, length: int, keys: Sequence[int] = ()) -> None:
        self.length = length
        self.keys = keys
        # The longest prefix that any node has announced.
        self.known_tokens = 0
        # Those that are worth a look, whatever their load.
        self.nodes: list[NodeView] = []
        # Where the prompt's last image or clip ends. A node that holds less must run the encoder.
        self.media_end = 0

    def held_tokens(self, node: NodeView) -> tuple[int, int]:
        """On its device by the time that a new job runs, and there or in its host memory."""
        return 0, 0

    def holder_for(self, node: NodeView, now: float) -> tuple[NodeView | None, int]:
        """The peer with the longest prefix that `node` could fetch, and its tokens, if `node` has fewer."""
        return None, 0


class _Found(Prefixes):
    def __init__(
        self,
        length: int,
        keys: Sequence[int],
        page_size: int,
        match: Match,
        holders: list[NodeView],
        promised: dict[NodeView, int],
        lenders: Iterable[NodeView],
    ) -> None:
        super().__init__(length, keys)
        self.nodes = [*holders, *promised]
        self._page_size = page_size
        self._match = match
        self._promised = promised
        self._held: dict[NodeView, tuple[int, int]] = {}
        self._announced = {node: match.pages(node.id) for node in holders}
        self.known_tokens = self._announced[holders[0]][1] * page_size if holders else 0
        offers = [(node, self._announced[node][0] * page_size) for node in lenders]
        self._offers = sorted(offers, key=lambda offer: (-offer[1], offer[0].requests))

    def held_tokens(self, node: NodeView) -> tuple[int, int]:
        if node not in self._held:
            device, anywhere = self._announced.get(node) or self._match.pages(node.id)
            promised = self._promised.get(node, 0)
            self._held[node] = max(device, promised) * self._page_size, max(anywhere, promised) * self._page_size
        return self._held[node]

    def holder_for(self, node: NodeView, now: float) -> tuple[NodeView | None, int]:
        own_tokens = self.held_tokens(node)[0]
        for holder, tokens in self._offers:
            if tokens <= own_tokens:
                break
            if node.can_fetch_from(holder, now):
                return holder, tokens
        return None, 0


class CacheMap:
    def __init__(self, max_keys: int = MAX_KEYS) -> None:
        self.index = PageIndex(max_keys)
        self.promises = Promises()
        # The nodes that announce their pages.
        self._nodes: dict[str, NodeView] = {}
        self._turns = count()

    @property
    def matters(self) -> bool:
        """With a single node, no choice depends on what it holds."""
        return len(self._nodes) > 1

    def add(self, node: NodeView) -> None:
        """Safe to call twice."""
        # An older node fills neither field, and announces nothing.
        if node.capacity.chunk_tokens or node.capacity.shares_prefixes:
            self._nodes[node.id] = node
            for each in self._nodes.values() if self.matters else ():
                if each.id not in self.index:
                    self.index.add(each.id)
                    each.link.want_cache()

    def remove(self, node_id: str) -> None:
        self._nodes.pop(node_id, None)
        self.index.remove(node_id)

    def on_events(self, node_id: str, events: CacheEvents) -> None:
        if node_id in self.index and not self.index.apply(node_id, events):
            self._nodes[node_id].link.want_cache()

    def tick(self) -> None:
        self.promises.tick()
        if self.index.tidy():
            for node in self._nodes.values():
                node.link.want_cache()

    def find(
        self, keys: Sequence[int], page_size: int, length: int, avoid: Collection[NodeView], leaving: NodeView | None
    ) -> Prefixes:
        """No pages are fetched from those in `avoid`, nor from a draining node other than `leaving`."""
        match, promised = self.index.match(keys), self.promises.match(keys)
        holders = [self._nodes[node_id] for node_id in islice(match.holders(next(self._turns)), MAX_HOLDERS)]
        if not holders and not promised:
            return Prefixes(length, keys)
        lenders = (
            node for node in holders if node is leaving or (node.member.state == STATE_READY and node not in avoid)
        )
        return _Found(length, keys, page_size, match, holders, promised, lenders)
