"""From a picture to the array that a model sees."""

import io
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from .decoding import MAX_PIXELS, SIXTEEN_BITS
from .errors import DataError, reading

Shape = tuple[int, int, int]

_INTERPOLATIONS = sorted(resampling.name.lower() for resampling in Image.Resampling)
_CROP_MODES = ("center", "squash", "border")
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)  # as in Pillow's conversion to grey
_ROUNDING_SLACK = 1e-4
_BRIGHTEST_OF_12_BITS = 2**12 - 1


class Geometry(NamedTuple):
    """How an image of another size is brought to the model's, in timm's terms.

    :param crop_pct: The share of each side that the crop keeps.
    :param crop_mode: `"center"` cuts off the longer side, `"squash"` distorts it, and `"border"` pads the shorter.
    :param crop_fill: The colour of that border, in 0…1.
    """

    crop_pct: float = 1.0
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    crop_fill: tuple[float, ...] = (0.0,)


def geometry_of(model: object) -> Geometry:
    """That of a classifier or a checkpoint, which has each setting as an attribute."""
    return Geometry._make(getattr(model, name, default) for name, default in Geometry._field_defaults.items())


def prepare_image(image: Image.Image, shape: Shape, **geometry: Any) -> np.ndarray:
    """Return `image` as a viewer shows it: float32 in 0..1, with `shape` (C, H, W).

    An image of size H x W keeps its pixels. Any other goes through timm's transform for evaluation, with the settings
    `crop_pct`, `interpolation`, `crop_mode` and `crop_fill`.
    """
    return fit_picture(image, shape, checked_geometry(shape, **geometry))


def fit_picture(picture: Image.Image | np.ndarray, shape: Shape, geometry: Geometry) -> np.ndarray:
    """`prepare_image`, also for an H x W x C array of integers in 0..255, or of floats in 0..1."""
    if isinstance(picture, np.ndarray):
        if picture.dtype.kind == "f":
            return _fit_floats(picture.astype(np.float32), shape, geometry)
        picture = Image.fromarray((picture[..., 0] if picture.shape[2] == 1 else picture).astype(np.uint8))
    image = as_displayed(picture)
    if image.mode == "F":
        return _fit_floats(np.atleast_3d(np.asarray(image)), shape, geometry)
    pixels = _resized(image.convert("L" if shape[0] == 1 else "RGB"), shape, geometry) / 255
    return np.atleast_3d(pixels).transpose(2, 0, 1).copy()


def _fit_floats(pixels: np.ndarray, shape: Shape, geometry: Geometry) -> np.ndarray:
    """Without rounding to 8 bits. Pillow holds floats one plane at a time, and timm pads those with zeros."""
    if shape[0] == 1 and pixels.shape[2] == 3:
        pixels = (pixels @ _LUMA_WEIGHTS)[..., None]
    planes = np.broadcast_to(pixels.transpose(2, 0, 1), (shape[0], *pixels.shape[:2]))
    unfilled = geometry._replace(crop_fill=(0.0,))
    fitted = [
        _resized(Image.fromarray(plane - fill), shape, unfilled) + fill
        for plane, fill in zip(planes, np.resize(np.array(geometry.crop_fill, np.float32), shape[0]), strict=True)
    ]
    return np.stack(fitted).clip(0, 1)  # Cubic filters overshoot.


def _resized(image: Image.Image, shape: Shape, geometry: Geometry) -> np.ndarray:
    from timm.data.transforms_factory import transforms_imagenet_eval  # It imports torch, which takes seconds.

    _, height, width = shape
    if image.size != (width, height):
        zoom = max(width / image.width, height / image.height) / geometry.crop_pct
        if geometry.crop_mode == "center" and image.width * image.height * zoom**2 > MAX_PIXELS:
            raise DataError(
                f"The image of {image.width} x {image.height} would pass {MAX_PIXELS:,} pixels when resized. "
                "Crop it first."
            )
        settings = geometry._asdict()
        fill = np.resize(settings.pop("crop_fill"), len(image.getbands())).tolist()
        resize, crop, _ = transforms_imagenet_eval((height, width), mean=fill, normalize=False, **settings).transforms
        with reading("The image", "Check its size, and `crop_pct`.", ValueError):
            image = crop(resize(image))
    return np.asarray(image, dtype=np.float32)


def checked_geometry(shape: Shape, **settings: Any) -> Geometry:
    geometry = Geometry(**settings)
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise DataError(
            f"Images cannot take the shape {tuple(shape)}. Give (channels, height, width), with 1 or 3 channels."
        )
    if not 0 < geometry.crop_pct < math.inf:
        raise DataError(f"crop_pct is {geometry.crop_pct}. Give the share of each side to keep, such as 0.875.")
    for name, choices in ("interpolation", _INTERPOLATIONS), ("crop_mode", _CROP_MODES):
        if getattr(geometry, name) not in choices:
            raise DataError(f"The {name} {getattr(geometry, name)!r} is unknown. Choose from {', '.join(choices)}.")
    return geometry


def within(pixels: np.ndarray, white: int) -> bool:
    """Whether all values lie in 0..`white`, give or take rounding. NaN does not."""
    return float(pixels.min()) >= -_ROUNDING_SLACK and float(pixels.max()) <= white + _ROUNDING_SLACK


def as_displayed(image: Image.Image) -> Image.Image:
    """Upright and opaque, in mode L, RGB, or F with values in 0..1."""
    white = _white(image)
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255, which turns a 16-bit image white.
        pixels = np.asarray(image, dtype=np.float32)
        if not within(pixels, white):
            raise DataError(f"The image has values outside 0..{white}. Save it with 8 or 16 bits a channel.")
        return Image.fromarray(pixels / white)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _through_colour_profile(image)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")  # converting would copy it
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _white(image: Image.Image) -> int:
    """The value that stands for white. Files of 32-bit numbers do not say, and hold the ranges of smaller types."""
    if not image.mode.startswith(("I", "F")):
        # Pillow keeps only the upper 8 bits of colour.
        if SIXTEEN_BITS in image.info and np.asarray(image.convert("RGB")).max() <= _BRIGHTEST_OF_12_BITS >> 8:
            raise _unknown_depth()
        return 255
    brightest = float(np.asarray(image).max())
    if image.mode == "F":
        # Up to 2 is more likely 0..1 that overshot, and is refused, than 0..255 that is all but black.
        return 1 if brightest < 2 else 255
    tags = getattr(image, "tag_v2", {})
    stated = int(np.max(tags.get(ExifTags.Base.MaxSampleValue, 0)))
    # Some writers put the image's own brightest value there.
    if stated in {2**bits - 1 for bits in range(8, 16)}:
        return stated
    if tags.get(ExifTags.Base.BitsPerSample) == (12,):
        return _BRIGHTEST_OF_12_BITS
    # Pillow opens a 16-bit PGM in the 32-bit mode too.
    if image.mode == "I" and image.format != "PPM" and brightest <= 255:
        return 255
    if 0 < brightest <= _BRIGHTEST_OF_12_BITS:
        raise _unknown_depth()
    return 65535


def _unknown_depth() -> DataError:
    return DataError(
        "The image has 16 bits a channel but no value above 4095, so it may be almost black, or hold 8, 10 or 12 bits. "
        "Scale the images to 0..65535, or save them with 8 bits."
    )


def _through_colour_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    with reading("The colour profile", "Save the image again as RGB.", ImageCms.PyCMSError):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        if profile.profile.xcolor_space != "CMYK":  # left over from before a conversion; viewers ignore it
            return image.convert("RGB")
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply(image)
