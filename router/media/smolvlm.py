"""SmolVLM and Idefics3: an image is cut into square tiles, which a small copy of the whole follows.

At low detail there is that copy alone.
"""

from typing import TYPE_CHECKING, ClassVar

import msgspec

from baton.router.media.processor import ImageProcessor, Positive, Processed, Resampling

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS = 1
MAX_EDGE = 4096
BORDER = "<fake_token_around_image>"


class Edge(msgspec.Struct, frozen=True):
    longest_edge: Positive


class SmolVlmProcessor(ImageProcessor, kw_only=True, frozen=True):
    placeholder: ClassVar[str] = "<image>"

    do_resize: bool = True
    size: Edge = Edge(4 * 364)
    do_image_splitting: bool = True
    max_image_size: Edge = Edge(364)
    resample: Resampling = LANCZOS
    image_seq_len: Positive = 169

    def process_image(self, image: "Image", low_detail: bool) -> Processed:
        side, positions = self.max_image_size.longest_edge, self.placeholder * self.image_seq_len
        if self.do_resize:
            size = _scaled(image.size, self.size.longest_edge, multiple=2)
            image = image.resize(_scaled(size, MAX_EDGE) if max(size) > MAX_EDGE else size, self.resample)
        tiles, text = [], ""
        if self.do_image_splitting and not low_detail and max(image.size) > side:
            image = image.resize(_scaled(image.size, _round_up(max(image.size), side), multiple=side), self.resample)
            for row, top in enumerate(range(0, image.height, side), 1):
                for column, left in enumerate(range(0, image.width, side), 1):
                    tiles.append(image.crop((left, top, left + side, top + side)))
                    text += f"{BORDER}<row_{row}_col_{column}>{positions}"
                text += "\n"
            text += "\n"
        tiles.append(image.resize((side, side), self.resample))
        return Processed(self.tensors(tiles), (), f"{text}{BORDER}<global-img>{positions}{BORDER}")


def _scaled(size: tuple[int, int], longest: int, multiple: int = 1) -> tuple[int, int]:
    """The width and height with the longer at `longest`, and the shorter rounded up to a multiple."""
    aspect = size[0] / size[1]
    shorter = max(1, _round_up(int(longest / aspect if aspect >= 1 else longest * aspect), multiple))
    return (longest, shorter) if aspect >= 1 else (shorter, longest)


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
