"""What an ONNX file or an inference server declares of its tensors, and how our images become its input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from art_vit.checks import check_choice
from art_vit.errors import UserError
from art_vit.estimators.black_box import to_8_bits
from art_vit.models.shapes import check_input_shape

MeanAndStd = tuple[ArrayLike, ArrayLike]


class TensorSpec(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]  # None is a free size

    @property
    def holds_labels(self) -> bool:
        """Text and wide integers are labels. Narrow integers are the scores of a quantised model."""
        return self.dtype.kind == "O" or (self.dtype.kind in "iu" and self.dtype.itemsize >= np.int32().itemsize)


class TensorOptions(NamedTuple):
    """What the user says of a model's tensors, where the model leaves it open."""

    layout: str | None
    preprocessing: MeanAndStd | None
    output: str | None


def checked_input_shape(shape: Sequence[int] | None) -> tuple[int, int, int]:
    if shape is None or len(shape) != 3 or shape[0] not in (1, 3):
        raise UserError(f"Give `input_shape` as (1 or 3 channels, height, width), such as (3, 224, 224), not {shape}.")
    check_input_shape(shape)
    channels, height, width = map(int, shape)
    return channels, height, width


def only_input(inputs: Sequence[TensorSpec]) -> TensorSpec:
    if len(inputs) != 1:
        raise UserError(f"The model must declare one input, the image, but it has {[spec.name for spec in inputs]}.")
    return inputs[0]


def chosen_output(outputs: Sequence[TensorSpec], name: str | None, nb_classes: int | None) -> TensorSpec:
    """The named output, or the only one, or the only one that can be the scores."""
    if name is not None:
        check_choice("output", name, [spec.name for spec in outputs])
        return next(spec for spec in outputs if spec.name == name)
    if len(outputs) == 1:
        return outputs[0]
    rows = [spec for spec in outputs if spec.shape[1:] not in ((), (1,))]
    # A single float may be the model's answer, and the row beside it its features.
    if sum(spec.dtype.kind == "f" for spec in outputs) > 1:
        rows = [spec for spec in rows if nb_classes is not None and nb_classes in spec.shape[1:]]
    if len(rows) == 1 and rows[0].dtype.kind == "f":
        return rows[0]
    raise UserError(f"The model declares the outputs {[spec.name for spec in outputs]}. Name one as `output`.")


@dataclass(frozen=True)
class ImageInput:
    """A model's image tensor. `batch` is its fixed batch size, if it has one."""

    spec: TensorSpec
    image_shape: tuple[int, int, int]
    channels_last: bool
    batch: int | None
    mean: np.ndarray
    std: np.ndarray
    is_bgr: bool = False

    @classmethod
    def read(cls, spec: TensorSpec, input_shape: Sequence[int] | None, options: TensorOptions) -> Self:
        layout = options.layout
        preprocessing = options.preprocessing
        check_choice("layout", layout, (None, "NCHW", "NHWC"))
        if len(spec.shape) not in (3, 4) or not (spec.dtype.kind == "f" or spec.dtype == np.uint8):
            raise UserError(
                f"The input {spec.name!r} is {spec.dtype} of shape {spec.shape}, but images need floats or uint8, "
                "with axes for the channels, the height and the width."
            )
        if spec.dtype == np.uint8 and preprocessing is not None:
            raise UserError(f"The input {spec.name!r} takes 8-bit pixels as they are. Leave out `preprocessing`.")
        given = None if input_shape is None else checked_input_shape(input_shape)
        channels_last, declared = _layout(spec, given, layout)
        if given is None and None in declared:
            raise UserError(f"The input {spec.name!r} has the free shape {spec.shape}. Give `input_shape`.")
        shape = given or checked_input_shape([size or 0 for size in declared])
        batch = spec.shape[0] if len(spec.shape) == 4 else 1
        return cls(spec, shape, channels_last, batch, *_mean_and_std(preprocessing, shape[0]))

    def tensor(self, x: np.ndarray) -> np.ndarray:
        """Images (N, C, H, W) in 0…1 as the model takes them."""
        values = to_8_bits(x) if self.spec.dtype == np.uint8 else (x - self.mean) / self.std
        return self.arranged(torch.from_numpy(values)).numpy().astype(self.spec.dtype, copy=False)

    def arranged(self, x: Tensor) -> Tensor:
        """RGB values (N, C, H, W) in the model's order and layout. A fixed batch is filled up with repeats."""
        x = x.flip(1) if self.is_bgr else x
        if self.batch and self.batch != len(x):
            x = x[torch.arange(self.batch, device=x.device) % len(x)]
        x = x.movedim(1, 3) if self.channels_last else x
        return (x if len(self.spec.shape) == 4 else x[0]).contiguous()


def _layout(
    spec: TensorSpec, given: tuple[int, int, int] | None, layout: str | None
) -> tuple[bool, tuple[int | None, ...]]:
    """Whether the channels come last, and the declared (C, H, W)."""
    first, second, third = spec.shape[-3:]
    readings = {"NCHW": (first, second, third), "NHWC": (third, first, second)}
    fitting = [
        name
        for name, sizes in readings.items()
        if layout in (None, name)
        and sizes[0] in (None, 1, 3)
        and all(size in (None, wanted) for size, wanted in zip(sizes, given or sizes, strict=True))
    ]
    if not fitting:
        wanted = f"images of (channels, height, width) = {given}" if given else "images with 1 or 3 channels"
        raise UserError(f"The input {spec.name!r} has shape {spec.shape}, which does not fit {wanted}.")
    if len(fitting) > 1:
        fitting = [name for name in fitting if readings[name][0] is not None]
    if len(fitting) != 1:
        raise UserError(f'The shape {spec.shape} does not tell where the channels are. Give layout="NCHW" or "NHWC".')
    return fitting[0] == "NHWC", readings[fitting[0]]


def _mean_and_std(preprocessing: MeanAndStd | None, channels: int) -> tuple[np.ndarray, np.ndarray]:
    problem = f"`preprocessing` must be (mean, std), each one number or {channels}, and std above 0: {preprocessing}."
    try:
        mean, std = (
            np.broadcast_to(np.ravel(part).astype(np.float32), channels).reshape(1, -1, 1, 1).copy()
            for part in ((0, 1) if preprocessing is None else preprocessing)
        )
    except (TypeError, ValueError):
        raise UserError(problem) from None
    if not (math.isfinite(mean.sum() + std.sum()) and (std > 0).all()):
        raise UserError(problem)
    return mean, std
