"""An image file as a viewer shows it: upright, in RGB, and on white where it is transparent."""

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

# `read_image` has its own limit, and reads only the first frame.
Image.MAX_IMAGE_PIXELS = None


def read_image(data: bytes, max_pixels: int) -> Image.Image:
    try:
        image = Image.open(BytesIO(data), formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise BadFile(f"has {image.width}x{image.height} pixels; the limit is {max_pixels} (--max-image-pixels)")
        image.load()
        turn = TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        shown = _in_rgb(image)
        return shown if turn is None else shown.transpose(turn)
    except UnidentifiedImageError:
        raise BadFile(f"is not a file in one of the formats {', '.join(FORMATS)}") from None
    except BadFile:
        raise
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise BadFile(f"is corrupt: {str(error)[:200]}") from None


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
