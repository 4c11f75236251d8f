"""One step's pages for one room, cut into frames as their layers are computed."""

from baton.bootstrap.leases import Leases, lease_holds
from baton.bootstrap.room import Link
from baton.proto.bootstrap_pb2 import Pages, RoomFrame


def blocks(pages: Pages, most_pages: int) -> list[Pages]:
    return [
        Pages(
            first_page=pages.first_page + start,
            source_pages=pages.source_pages[start : start + most_pages],
            lease=pages.lease,
        )
        for start in range(0, len(pages.source_pages), most_pages)
    ]


class Shipment:
    """Used by the runner's thread, so it touches nothing that the step loop owns.

    A frame is queued only once its layers are in the pool. So no connection ever waits for a layer, which would stop
    its heartbeats and hold up other rooms' frames.
    """

    def __init__(self, link: Link, attempt: int, pages: Pages, layers: int, leases: Leases) -> None:
        self._link = link
        self._attempt = attempt
        self._pages = pages
        self._layers = layers
        self._leases = leases
        self._sent_layers = 0

    def send_up_to(self, layers: int) -> None:
        """The first `layers` are in the pool. Thin layers wait for the next, to leave as one block."""
        link, page_count = self._link, len(self._pages.source_pages)
        if layers < self._layers and (layers - self._sent_layers) * page_count < link.early_layer_pages:
            return
        if not lease_holds(self._leases.table, self._pages.lease):
            return  # the room has closed
        frame_layer_pages = link.block_pages * self._layers
        layers_a_frame = max(1, frame_layer_pages // page_count)
        for first_layer in range(self._sent_layers, layers, layers_a_frame):
            for block in blocks(self._pages, frame_layer_pages):
                block.first_layer, block.layer_count = first_layer, min(layers_a_frame, layers - first_layer)
                link.send(RoomFrame(attempt=self._attempt, pages=block))
        self._sent_layers = layers
