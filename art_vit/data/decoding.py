"""From an encoded image to a Pillow image, within the pixel limit."""

import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from .errors import DataError, reading

MAX_PIXELS = 300_000_000
# Other formats are decoded whole, at up to 4 bytes a pixel, and laying them over white takes three such copies.
MAX_DECODED_PIXELS = 128_000_000
SIXTEEN_BITS = "sixteen_bits"  # the key in `Image.info` that marks colour which Pillow cut down to 8 bits
# A JPEG this large is decoded at a quarter of its sides, which is still far more than a classifier sees.
_REDUCE_ABOVE_PIXELS = 64_000_000
_pillow_limit_lock = threading.Lock()


@contextmanager
def _pillow_limit_raised() -> Iterator[None]:
    # Pillow's limit is a global that refuses a 200-megapixel photograph. The user's setting is put back.
    with _pillow_limit_lock:
        previous = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous


def decode_image(source: Path | bytes, place: object) -> Image.Image:
    """Decode the first frame of `source`, which errors call `place`."""
    cure = "Replace or remove this image, or save it again as JPEG or PNG."
    # Pillow's decoders raise many kinds of exception on damaged files.
    with (
        reading(place, cure, Exception),
        io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as stream,
        _pillow_limit_raised(),
    ):
        try:
            image = Image.open(stream)
            too_large = image.width * image.height > MAX_PIXELS
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            too_large = True
        except Image.UnidentifiedImageError:
            raise DataError(f"{place}: is empty, damaged or not in an image format that Pillow reads. {cure}") from None
        if too_large:
            raise DataError(f"{place}: has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.")
        if image.width * image.height > _REDUCE_ABOVE_PIXELS:
            image.draft(None, (max(1, image.width // 4), max(1, image.height // 4)))
        if image.width * image.height > MAX_DECODED_PIXELS:
            raise DataError(
                f"{place}: has {image.width} x {image.height} pixels, and the limit for formats other than JPEG is "
                f"{MAX_DECODED_PIXELS:,}. Scale it down, or save it as JPEG."
            )
        if any(re.search(r";16[BLN]", str(tile[3])) for tile in image.tile):
            image.info[SIXTEEN_BITS] = True
        try:
            image.load()
        except MemoryError:
            raise DataError(f"{place}: is too large for the free memory. Scale it down.") from None
        image.getexif()  # some formats read the orientation from the stream, which is about to close
    return image
