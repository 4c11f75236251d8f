"""Files as cameras, editors and recorders write them, and as they arrive damaged."""

import random
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from baton.router.media.images import read_image
from baton.router.media.processor import BadFile, FileLimits
from baton.router.media.qwen2_audio import Qwen2AudioProcessor
from baton.router.media.sounds import read_sound
from tests.router.media_models import image_file, picture, sound_file, tones

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def pixels(file, max_pixels=10_000):
    return np.asarray(read_image(file, max_pixels))


def row(mode, *values):
    image = Image.new(mode, (len(values), 1))
    image.putdata(values)
    return image


def palette():
    image = row("P", 0, 1)
    image.putpalette([*RED, *BLUE])
    return image


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_rotated_image_reads_upright(format):
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(format, {})
    for orientation in range(1, 9):
        stored = picture(16, 8)
        (exif := stored.getexif())[ExifTags.Base.Orientation] = orientation
        read = pixels(image_file(stored, format, exif=exif.tobytes(), **options))
        shown = np.asarray(ImageOps.exif_transpose(stored), int)
        assert read.shape == ((16, 8, 3) if orientation > 4 else (8, 16, 3)) and np.abs(read - shown).max() < 8


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_metadata_does_not_spoil_an_image(format):
    plain = pixels(image_file(picture(16, 8), format))
    for exif in (b"nonsense", b"II*\0", b"II*\0\xff\xff\0\0", b"MM\0*\0\0\0\x08\0\x09\x01\x12"):
        assert np.array_equal(pixels(image_file(picture(16, 8), format, exif=b"Exif\0\0" + exif)), plain)


ANIMATED = {"save_all": True, "append_images": [row("RGB", BLUE, BLUE)]}
LOOKS = {
    "grey": (row("L", 0, 99), "PNG", {}, [(0, 0, 0), (99, 99, 99)]),
    "one bit": (row("1", 0, 1), "PNG", {}, [(0, 0, 0), WHITE]),
    "16 bits": (row("I;16", 99 * 257, 65535), "PNG", {}, [(99, 99, 99), WHITE]),
    "16 bits, TIFF": (row("I;16B", 99 * 257, 65535), "TIFF", {}, [(99, 99, 99), WHITE]),
    "16 bits, transparent": (row("I;16", 99 * 257, 7), "PNG", {"transparency": 7}, [(99, 99, 99), WHITE]),
    "floats": (row("F", 0.2, 1.0), "TIFF", {}, [(51, 51, 51), WHITE]),
    "alpha": (row("RGBA", (0, 0, 0, 0), (*RED, 51)), "PNG", {}, [WHITE, (255, 204, 204)]),
    "alpha, WebP": (row("RGBA", (0, 0, 0, 0), (*RED, 255)), "WEBP", {"lossless": True}, [WHITE, RED]),
    "grey and alpha": (row("LA", (0, 0), (99, 255)), "PNG", {}, [WHITE, (99, 99, 99)]),
    "transparent colour": (row("RGB", RED, BLUE), "PNG", {"transparency": RED}, [WHITE, BLUE]),
    "palette": (palette(), "PNG", {}, [RED, BLUE]),
    "palette with alpha": (palette(), "PNG", {"transparency": bytes([51, 255])}, [(255, 204, 204), BLUE]),
    "transparent GIF": (palette(), "GIF", {"transparency": 1}, [RED, WHITE]),
    "CMYK": (row("CMYK", (0, 255, 255, 0), (0, 0, 0, 0)), "TIFF", {}, [RED, WHITE]),
    "CMYK, JPEG": (row("CMYK", (0, 255, 255, 0)), "JPEG", {"quality": 100}, [RED]),
    "animated GIF": (row("RGB", RED, WHITE), "GIF", ANIMATED, [RED, WHITE]),
    "animated PNG": (row("RGB", RED, WHITE), "PNG", ANIMATED, [RED, WHITE]),
    "animated WebP": (row("RGB", RED, WHITE), "WEBP", ANIMATED | {"lossless": True}, [RED, WHITE]),
    "a phone's JPEG with a second picture": (row("RGB", WHITE, WHITE), "MPO", ANIMATED, [WHITE, WHITE]),
}


@pytest.mark.parametrize("name", LOOKS)
def test_an_image_reads_as_it_looks(name):
    image, format, options, shown = LOOKS[name]
    assert list(map(tuple, pixels(image_file(image, format, **options))[0].tolist())) == shown


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_damaged_image_is_read_or_refused_and_half_of_one_is_refused(format):
    file, rng = image_file(picture(40, 30), format), random.Random(0)
    with pytest.raises(BadFile, match=r"is corrupt|is not a file"):
        pixels(file[: len(file) // 2])
    for _ in range(60):
        damaged = bytearray(file)
        damaged[rng.randrange(160)] = rng.randrange(256)
        try:
            assert pixels(bytes(damaged)).shape[2] == 3
        except BadFile as error:
            assert str(error).startswith(("is ", "has more than"))


def test_the_limit_of_pixels_is_exact_and_comes_before_decoding():
    file = image_file(picture(40, 30))
    assert pixels(file, 1200).shape == (30, 40, 3)
    gif = bytearray(image_file(palette(), "GIF", disposal=2))
    struct.pack_into("<HH", gif, gif.index(b",\0\0\0\0") + 5, 60_000, 60_000)
    for too_large, limit in ((file[:100], 1199), (file, 100), (bytes(gif), 10**8)):
        with pytest.raises(BadFile, match=f"more than {limit} pixels"):
            pixels(too_large, limit)


@pytest.mark.parametrize(
    ("format", "subtype", "rate_hz", "channels", "tolerance"),
    [
        ("WAV", "PCM_16", 16000, 1, 1e-4),
        ("WAV", "PCM_24", 48000, 2, 0.002),
        ("WAV", "PCM_U8", 22050, 1, 0.02),
        ("WAV", "ULAW", 8000, 1, 0.03),
        ("WAVEX", "FLOAT", 96000, 6, 0.002),
        ("FLAC", "PCM_16", 44100, 2, 0.002),
        ("MP3", None, 44100, 2, 0.05),
        ("OGG", "VORBIS", 32000, 1, 0.05),
        ("OGG", "OPUS", 48000, 1, 0.05),
    ],
)
def test_a_clip_sounds_the_same_in_any_format_rate_and_number_of_channels(
    format, subtype, rate_hz, channels, tolerance
):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    heard = read_sound(sound_file(np.outer(tones(0.5, rate_hz), gains), rate_hz, format, subtype), 16000, 30)
    assert len(heard) == 8000 and np.abs(heard - tones(0.5))[1000:-1000].max() < tolerance


def test_a_streamed_wav_whose_header_has_no_length_is_read():
    file = bytearray(whole := sound_file(tones(0.1)))
    file[4:8] = file[40:44] = b"\xff" * 4
    assert np.array_equal(read_sound(bytes(file), 16000, 30), read_sound(whole, 16000, 30))


def test_a_clip_that_cannot_be_heard_is_refused():
    flac = sound_file(tones(1), format="FLAC")
    for file, seconds, cause in (
        (b"RIFF and no more", 30, "is not a whole WAV"),
        (flac[: len(flac) // 2], 30, "is not a whole WAV"),
        (sound_file(tones(0)), 30, "holds no samples"),
        (sound_file(tones(0.02)), 30, "too short"),
        (sound_file([0.0, np.nan], subtype="FLOAT"), 30, "not numbers"),
        (sound_file(tones(0.001), 2_000_000), 30, "samples a second"),
        (flac, 0.99, "longer than 0.99 s"),
        (sound_file(np.zeros(3001), 100), 60, "longer than the 30 s that this model hears"),
    ):
        with pytest.raises(BadFile, match=cause):
            Qwen2AudioProcessor().process(file, FileLimits(1, seconds), low_detail=False)


def test_a_long_clip_is_refused_without_being_held():
    file = sound_file(np.zeros(12_000_000, np.int16), format="FLAC")
    tracemalloc.start()
    with pytest.raises(BadFile, match="longer than 30 s"):
        read_sound(file, 16000, 30)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 12_000_000
