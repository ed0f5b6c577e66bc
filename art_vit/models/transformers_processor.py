"""What a transformers image processor does to an image, in our terms, and back."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import nn

from art_vit.checks import import_extra
from art_vit.errors import UserError
from art_vit.models.shapes import check_input_shape

_VIT = {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5, "do_center_crop": False}
_DEIT = {**_VIT, "size": 256, "resample": 3, "crop_size": 224, "do_center_crop": True}
# The defaults of the processors that are read without the transformers package.
_PLAIN = {"ViT": _VIT, "DeiT": _DEIT}
# The file that the first release of `Pretrained.save` wrote, which names no processor.
_FIRST_FORMAT = {"size", "crop_pct", "resample", "image_mean", "image_std"}
# The side of the images on which other processors are tried. No model takes this size.
_SIDE = 509


class ImageSettings(NamedTuple):
    """The model's channel `c` is `(image[order[c]] - mean[c]) / std[c]`, for an RGB image in 0…1."""

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    order: tuple[int, ...]
    crop_pct: float
    interpolation: str
    crop_mode: str


def read_processor(repository: str, config: dict[str, Any], stored: dict[str, Any]) -> ImageSettings:
    """`config` and `stored` are the contents of config.json and preprocessor_config.json."""
    channels = config.get("num_channels") or config.get("vision_config", {}).get("num_channels", 3)
    given = {key: value for key, value in stored.items() if value is not None}
    for key in {"size", "crop_size"} & set(given):
        check_input_shape((channels, *pair(given[key])))
    if set(stored) == _FIRST_FORMAT:
        return _from_plain({**_VIT, **given}, channels)._replace(crop_pct=given["crop_pct"], crop_mode="center")
    kind = given.get("image_processor_type") or given.get("feature_extractor_type")
    kind = kind or ("ViT" if config["model_type"] == "vit" else "")
    kind = kind.removesuffix("Fast").removesuffix("ImageProcessor").removesuffix("FeatureExtractor")
    if kind in _PLAIN and not given.get("do_pad"):
        settings = {**_PLAIN[kind], **given}
        if not settings.get("do_resize", True):
            settings["size"] = (
                settings["crop_size"] if settings["do_center_crop"] else config.get("image_size", settings["size"])
            )
        return _from_plain(settings, channels)
    transformers = import_extra("transformers", "transformers")
    processor = transformers.AutoImageProcessor.from_pretrained(repository, trust_remote_code=False)
    try:
        return _observed(processor, channels, config.get("image_size"))
    except (AttributeError, TypeError) as error:
        raise UserError(f"its image processor fails with the settings in preprocessor_config.json: {error}") from error


def processor_config(settings: ImageSettings) -> dict[str, Any]:
    """A preprocessor_config.json with which transformers prepares images as we do."""
    height, width = settings.size
    size = {"height": math.floor(height / settings.crop_pct), "width": math.floor(width / settings.crop_pct)}
    keeps_proportions = settings.crop_mode == "center" and height == width
    return {
        "image_processor_type": "ViTImageProcessor",
        "size": {"shortest_edge": size["height"]} if keeps_proportions else size,
        "do_center_crop": keeps_proportions or settings.crop_pct != 1,
        "crop_size": {"height": height, "width": width},
        "crop_pct": settings.crop_pct,
        "resample": int(Image.Resampling[settings.interpolation.upper()]),
        "image_mean": settings.mean,
        "image_std": settings.std,
    }


@torch.no_grad()
def taking_rgb(module: nn.Module, settings: ImageSettings) -> ImageSettings:
    """Reorder the weights of the first convolution, so that a model that takes BGR takes RGB from now on."""
    order = list(settings.order)
    rgb = np.argsort(settings.order).tolist()
    if order == sorted(order):
        return settings
    x = torch.rand(1, len(order), *settings.size, generator=torch.Generator()).to(next(module.parameters()))
    expected = module.eval()(x[:, order]).logits
    for layer in [m for m in module.modules() if isinstance(m, nn.Conv2d) and m.weight.shape[1] == len(order)][:1]:
        layer.weight.copy_(layer.weight[:, rgb])
    if (module(x).logits - expected).abs().max() > 8 * torch.finfo(x.dtype).eps ** 0.5 * expected.abs().max():
        raise UserError("its image processor reorders the channels, and the model's first layer cannot undo that")
    mean, std = (tuple(values[channel] for channel in rgb) for values in (settings.mean, settings.std))
    return settings._replace(mean=mean, std=std, order=tuple(sorted(order)))


def pair(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def per_channel(values: Any, channels: int) -> tuple[float, ...]:
    values = list(values) if isinstance(values, list | tuple) else [values]
    return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels


def _from_plain(settings: dict[str, Any], channels: int) -> ImageSettings:
    resized = pair(settings["size"])
    size = pair(settings["crop_size"]) if settings["do_center_crop"] else resized
    crop_pct = size[0] / resized[0]
    if size != resized and math.floor(size[0] / settings.get("crop_pct", crop_pct)) == resized[0]:
        crop_pct = settings.get("crop_pct", crop_pct)
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    pairs = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0.0, 1.0)
    mean, std = (tuple(value / scale for value in per_channel(values, channels)) for values in pairs)
    keeps_proportions = isinstance(settings["size"], dict) and settings["size"].get("shortest_edge")
    geometry = crop_pct, _interpolation(settings["resample"]), "center" if keeps_proportions else "squash"
    return ImageSettings(size, mean, std, tuple(range(channels)), *geometry)


def _observed(processor: Any, channels: int, model_size: Any) -> ImageSettings:
    """Each of transformers' processors has settings and defaults of its own, so see what it does to known images."""

    def processed(pixels: np.ndarray, height: int = _SIDE) -> np.ndarray:
        pixels = np.broadcast_to(pixels, (height, _SIDE, channels)).astype(np.uint8)
        values = processor(Image.fromarray(pixels.squeeze()), return_tensors="pt").get("pixel_values")
        if values is None or values.dim() != 4 or values.shape[1] != channels:
            raise UserError(
                f"its {type(processor).__name__} does not turn an image into an image of {channels} channels"
            )
        return values[0].double().numpy()

    black = processed(np.zeros(1))[:, :1, :1]
    gains = np.stack([(processed(255 * colour) - black)[:, 0, 0] for colour in np.eye(channels)], axis=1)
    order = np.abs(gains).argmax(1)
    gain = gains[range(channels), order][:, None, None]
    colour = np.arange(channels) * 50 + 40
    if len(set(order)) < channels or not np.allclose(
        processed(colour), black + gain * colour[order, None, None] / 255, atol=1e-3 * np.abs(gain).max()
    ):
        raise UserError(f"its {type(processor).__name__} does more than to resize, crop and scale each channel")

    def seen_of(height: int) -> tuple[tuple[int, int], float]:
        """The size that the model gets of an image of that height, and the share of its rows."""
        ramp = ((processed(np.linspace(0, 255, height).round()[:, None, None], height) - black) / gain)[0]
        return ramp.shape, np.polyfit(np.arange(len(ramp)) / len(ramp), ramp[:, ramp.shape[1] // 2], 1)[0]

    size, seen = seen_of(_SIDE)
    tall_size, seen_of_tall = seen_of(2 * _SIDE)
    # A crop at the centre shows half as much of an image that is twice as tall.
    crop_mode = "squash" if tall_size == size and seen_of_tall > 0.75 * seen else "center"
    if size == (_SIDE, _SIDE):
        size = pair(model_size or dict(processor.size))
    crop_pct = 1.0
    if processor.do_resize:
        resized = pair(dict(processor.size))[0]
        stated = getattr(processor, "crop_pct", None) or 1.0, size[0] / resized, 1.0, 224 / 256
        crop_pct = next((share for share in stated if abs(share - seen) < 0.02), float(seen))
    mean = _as_stated(-black / gain, getattr(processor, "image_mean", None), 0.0)
    std = _as_stated(1 / gain, getattr(processor, "image_std", None), 1.0)
    return ImageSettings(
        size, mean, std, tuple(order.tolist()), crop_pct, _interpolation(processor.resample), crop_mode
    )


def _as_stated(seen: np.ndarray, *stated: Any) -> tuple[float, ...]:
    """The stated values where they are what was seen, since those carry no rounding error."""
    candidates = [per_channel(values, seen.size) for values in stated if values is not None]
    return next(
        (each for each in candidates if np.allclose(each, seen.ravel(), 1e-5, 1e-7)), tuple(seen.ravel().tolist())
    )


def _interpolation(resample: int) -> str:
    return Image.Resampling(resample).name.lower()
