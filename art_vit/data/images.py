"""From a picture to the array that a model sees."""

import io
import math
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps

from .decoding import MAX_PIXELS, SIXTEEN_BITS
from .errors import DataError, DataWarning, reading

Shape = tuple[int, int, int]

_FILTERS = {resampling.name.lower(): resampling for resampling in Image.Resampling}
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)  # as in Pillow's conversion to grey
_ROUNDING_SLACK = 1e-4


def prepare_image(
    image: Image.Image, shape: Shape, *, crop_pct: float = 1.0, interpolation: str = "bicubic"
) -> np.ndarray:
    """Return `image` as a viewer shows it: float32 in 0..1, with `shape` (C, H, W).

    An image of size H x W keeps its pixels. Any other is resized and centre-cropped as timm does for evaluation.
    """
    check_geometry(shape, crop_pct, interpolation)
    warn_if_dim(image, "The image")
    return fit_image(image, shape, crop_pct=crop_pct, interpolation=interpolation)


def warn_if_dim(image: Image.Image, name: str) -> bool:
    """Warn of 12 bits or fewer that are stored as 16. One image cannot tell its true depth, so none is guessed."""
    if image.mode.startswith("I"):
        brightest = int(np.asarray(image).max())
        dim = 0 < brightest < 2**12 and _white(image, brightest) > 255
    else:
        dim = SIXTEEN_BITS in image.info and int(np.asarray(image.convert("RGB")).max()) < 2**4
    if dim:
        message = (
            f"{name} is read as almost black: it has 16 bits a channel but no value above 4095. If the images hold "
            "8, 10 or 12 bits, scale them to 0..65535 or save them with 8 bits."
        )
        warnings.warn(DataWarning(message), stacklevel=3)
    return dim


def fit_image(image: Image.Image, shape: Shape, *, crop_pct: float, interpolation: str) -> np.ndarray:
    """`prepare_image` without its checks."""
    channels, height, width = shape
    image = _as_displayed(image)
    if channels == 1 and image.mode == "RGB":
        image = image.convert("L")
    if image.size != (width, height):
        image = _resize_and_crop(image, width, height, crop_pct, _FILTERS[interpolation])
    pixels: np.ndarray = np.asarray(image, dtype=np.float32)
    pixels = pixels.clip(0, 1) if image.mode == "F" else pixels / 255  # cubic filters overshoot in floats
    return np.broadcast_to(np.atleast_3d(pixels).transpose(2, 0, 1), shape).copy()


def prepare_pixels(pixels: np.ndarray, shape: Shape, *, crop_pct: float, interpolation: str) -> np.ndarray:
    """`prepare_image` for an H x W x C array of integers in 0..255, or of floats in 0..1, which are not rounded."""
    if pixels.dtype.kind != "f":
        pixels = pixels.astype(np.uint8)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return fit_image(image, shape, crop_pct=crop_pct, interpolation=interpolation)
    pixels = pixels.astype(np.float32)
    if shape[0] == 1 and pixels.shape[2] == 3:
        pixels = (pixels @ _LUMA_WEIGHTS)[..., None]
    # Pillow holds floats one plane at a time.
    planes = [
        fit_image(Image.fromarray(plane), (1, shape[1], shape[2]), crop_pct=crop_pct, interpolation=interpolation)
        for plane in pixels.transpose(2, 0, 1)
    ]
    return np.broadcast_to(np.concatenate(planes), shape)


def displayed_shape(image: Image.Image) -> Shape:
    image = _as_displayed(image)
    return len(image.getbands()), image.height, image.width


def check_geometry(shape: Shape, crop_pct: float, interpolation: str) -> None:
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise DataError(
            f"Images cannot take the shape {tuple(shape)}. Give (channels, height, width), with 1 or 3 channels."
        )
    if not 0 < crop_pct < math.inf:
        raise DataError(f"crop_pct is {crop_pct}. Give the share of each side to keep, such as 0.875.")
    if interpolation not in _FILTERS:
        raise DataError(f"The interpolation {interpolation!r} is unknown. Choose from {', '.join(sorted(_FILTERS))}.")


def within(pixels: np.ndarray, white: int) -> bool:
    """Whether all values lie in 0..`white`, give or take rounding. NaN does not."""
    return float(pixels.min()) >= -_ROUNDING_SLACK and float(pixels.max()) <= white + _ROUNDING_SLACK


def _as_displayed(image: Image.Image) -> Image.Image:
    """Upright and opaque, in mode L, RGB, or F with values in 0..1."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255, which turns a 16-bit image white.
        pixels = np.asarray(image, dtype=np.float32)
        white = _white(image, float(pixels.max()))
        if not within(pixels, white):
            raise DataError(f"The image has values outside 0..{white}. Save it with 8 or 16 bits a channel.")
        return Image.fromarray(pixels / white)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _through_colour_profile(image)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")  # converting would copy it
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _white(image: Image.Image, brightest: float) -> int:
    """The value that stands for white. Files of 32-bit numbers do not say, and hold the ranges of smaller types."""
    if image.mode == "F":
        # Up to 2 is more likely 0..1 that overshot, and is refused, than 0..255 that is all but black.
        return 1 if brightest < 2 else 255
    # Pillow opens a 16-bit PGM in the 32-bit mode too.
    return 255 if image.mode == "I" and image.format != "PPM" and brightest <= 255 else 65535


def _through_colour_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    with reading("The colour profile", "Save the image again as RGB.", ImageCms.PyCMSError):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        if profile.profile.xcolor_space != "CMYK":  # left over from before a conversion; viewers ignore it
            return image.convert("RGB")
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply(image)


def _resize_and_crop(
    image: Image.Image, width: int, height: int, crop_pct: float, resampling: Image.Resampling
) -> Image.Image:
    cover_width, cover_height = (max(1, math.floor(side / crop_pct)) for side in (width, height))
    # timm truncates the long side for a square target and rounds it otherwise; both are kept to get its pixels.
    if cover_width == cover_height:
        new_width, new_height = (int(cover_width * side / min(image.size)) for side in image.size)
    else:
        ratio = min(image.width / cover_width, image.height / cover_height)
        new_width, new_height = (round(side / ratio) for side in image.size)
    if new_width * new_height > MAX_PIXELS:
        raise DataError(
            f"The image of {image.width} x {image.height} would pass {MAX_PIXELS:,} pixels when resized. Crop it first."
        )
    left = _centred(new_width, width)
    top = _centred(new_height, height)
    return image.resize((new_width, new_height), resampling).crop((left, top, left + width, top + height))


def _centred(side: int, window: int) -> int:
    # With crop_pct above 1 the window is the larger one, and Pillow fills the margin with black as timm does.
    return round((side - window) / 2) if side >= window else -((window - side) // 2)
