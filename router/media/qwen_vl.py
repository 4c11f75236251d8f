"""Qwen2.5-VL and Qwen3-VL: an image keeps its shape, in whole tokens and within a budget of pixels."""

import math
from typing import TYPE_CHECKING, ClassVar

import msgspec

from baton.router.media.processor import BadFile, ImageProcessor, PerChannel, Positive, Processed, Resampling

if TYPE_CHECKING:
    from PIL.Image import Image

BICUBIC = 3
MAX_ASPECT = 200
LOW_DETAIL_PIXELS = 512 * 512


class Areas(msgspec.Struct, frozen=True):
    """In pixels, despite their names."""

    shortest_edge: Positive = 56 * 56
    longest_edge: Positive = 28 * 28 * 1280


class QwenVlProcessor(ImageProcessor, kw_only=True, frozen=True):
    placeholder: ClassVar[str] = "<|image_pad|>"

    image_mean: PerChannel = (0.48145466, 0.4578275, 0.40821073)
    image_std: PerChannel = (0.26862954, 0.26130258, 0.27577711)
    do_resize: bool = True
    size: Areas = Areas()
    # Older files have these, which go before `size`.
    min_pixels: Positive | None = None
    max_pixels: Positive | None = None
    resample: Resampling = BICUBIC
    patch_size: Positive = 14
    merge_size: Positive = 2

    def process_image(self, image: "Image", low_detail: bool) -> Processed:
        side = self.patch_size * self.merge_size
        if max(image.size) / min(image.size) > MAX_ASPECT:
            raise BadFile(f"is {image.width}x{image.height}; one side may be at most {MAX_ASPECT} times the other")
        if self.do_resize or low_detail:
            columns, rows = self._tokens_along(image.size, side, low_detail)
            image = image.resize((columns * side, rows * side), self.resample)
        elif image.width % side or image.height % side:
            raise BadFile(f"is {image.width}x{image.height}, and this model takes only multiples of {side}")
        rows, columns = image.height // side, image.width // side
        return Processed(self.tensors([image]), (1, rows, columns), self.placeholder * (rows * columns))

    def _tokens_along(self, size: tuple[int, int], side: int, low_detail: bool) -> list[int]:
        least, most = self.min_pixels or self.size.shortest_edge, self.max_pixels or self.size.longest_edge
        if low_detail:
            least, most = min(least, LOW_DETAIL_PIXELS), min(most, LOW_DETAIL_PIXELS)
        nearest = [round(length / side) for length in size]
        area = math.prod(nearest) * side**2
        if area > most:
            shrink = math.sqrt(math.prod(size) / most)
            return [max(1, math.floor(length / shrink / side)) for length in size]
        if area < least:
            grow = math.sqrt(least / math.prod(size))
            return [math.ceil(length * grow / side) for length in size]
        return nearest
