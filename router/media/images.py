"""An image file as a viewer shows it: upright, in RGB, and on white where it is transparent."""

import struct
import warnings
from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from baton.router.media.processor import BadFile

# Pillow has many more, which are little used or start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# By EXIF orientation.
TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
WHITE_OF_DEEP_GREY = {"I": 65535, "F": 1.0}


def read_image(data: bytes, max_pixels: int) -> Image.Image:
    """Of an animation or a document, the first frame."""
    # Pillow checks sizes itself, since merely opening a GIF or a PNG can allocate a frame of any size.
    Image.MAX_IMAGE_PIXELS = max_pixels
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of metadata, which a viewer skips too
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            return _shown(Image.open(BytesIO(data), formats=FORMATS))
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise BadFile(f"has more than {max_pixels} pixels (--max-image-pixels)") from None
    except UnidentifiedImageError:
        raise BadFile(f"is not a file in one of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise BadFile(f"is corrupt: {str(error)[:200]}") from None


def _shown(image: Image.Image) -> Image.Image:
    image.load()
    turn = None
    with suppress(SyntaxError, struct.error):  # Pillow's errors for EXIF data that it cannot read
        turn = TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    shown = _in_rgb(image)
    return shown if turn is None else shown.transpose(turn)


def _in_rgb(image: Image.Image) -> Image.Image:
    if white := WHITE_OF_DEEP_GREY.get(image.mode[0]):
        # Pillow would cut these off at 255.
        values = np.asarray(image, np.float32)
        grey = np.nan_to_num(values * (255 / white)).clip(0, 255).round().astype(np.uint8)
        grey[values == image.info.get("transparency", np.nan)] = 255
        image = Image.fromarray(grey)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        inks = ImageCms.ImageCmsProfile(BytesIO(profile))
        if inks.profile.xcolor_space == "CMYK":
            return ImageCms.buildTransform(inks, ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
