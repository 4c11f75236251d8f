"""Which weights made each token."""

from collections import defaultdict

from msgspec import Raw
from msgspec.json import encode

from baton.proto import inference_pb2 as pb


def metadata(weight_version: str) -> dict[str, str]:
    """OpenAI's clients take only strings here, so a version that is not known is left out."""
    return {"weight_version": weight_version} if weight_version else {}


class TokenSteps:
    """Each choice's list is kept as JSON, so a stream that repeats it in every chunk encodes each token once."""

    def __init__(self) -> None:
        self._items: dict[int, bytearray] = defaultdict(bytearray)

    def add(self, event: pb.GenerateEvent) -> None:
        self._items[event.choice] += b",%b" % encode(event.weight_version) * len(event.token_ids)

    def so_far(self, choice: int) -> Raw:
        return Raw(b"".join((b"[", self._items[choice][1:], b"]")))

    def take(self, choice: int) -> Raw:
        """Those since the last take."""
        steps = self.so_far(choice)
        del self._items[choice]
        return steps
