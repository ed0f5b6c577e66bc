"""Checks of the images and labels that users pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

REJECTED = -1


def to_tensor(x: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """As float32 on `device`. The result may share memory with `x`."""
    if not isinstance(x, Tensor):
        x = torch.from_numpy(np.require(x, np.float32, ["C", "W"]))
    return x.to(device, torch.float32)


def clip_bounds(estimator: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    bounds = (-np.inf, np.inf) if estimator.clip_values is None else estimator.clip_values
    low, high = (torch.tensor(bound, dtype=torch.float32, device=device) for bound in bounds)
    return low, high


def check_shape(estimator: Any, shape: tuple[int, ...]) -> None:
    expected = tuple(estimator.input_shape)
    if tuple(shape[1:]) in getattr(estimator, "input_shapes", [expected]):
        return
    if tuple(shape) == expected:
        cure = "Add a batch axis, as in `x[None]`."
    elif sorted(shape[1:]) == sorted(expected):
        cure = "The axes are in another order: transpose the images, or check `channels_first`."
    else:
        cure = "Resize the images, or correct `input_shape`."
    raise ValueError(f"The estimator takes images of shape (N, {', '.join(map(str, expected))}), not {shape}. {cure}")


def check_pixels(estimator: Any, x: np.ndarray | Tensor, tolerance: float = 1e-5) -> None:
    """Require finite values inside `clip_values`, give or take `tolerance` of their span."""
    if not len(x):
        return
    least, most = map(float, x.detach().aminmax() if isinstance(x, Tensor) else (x.min(), x.max()))
    if not np.isfinite([least, most]).all():
        raise ValueError("The images hold NaN or infinite values. Check how they were read and scaled.")
    if estimator.clip_values is None:
        return
    low, high = float(np.min(estimator.clip_values[0])), float(np.max(estimator.clip_values[1]))
    slack = tolerance * (high - low)
    if least < low - slack or most > high + slack:
        if least >= 0 and most > 20 * high:
            cure = "They look like 0…255: divide them by 255."
        elif least < 0 <= low:
            cure = "They look normalised: pass the pixels and give mean and std as `preprocessing`."
        else:
            cure = "Scale or clip them."
        raise ValueError(
            f"The images range from {least:.6g} to {most:.6g}, outside `clip_values` ({low:g}, {high:g}). {cure} "
            "If the model does take such values, pass their range as `clip_values`, or None."
        )


def checked_images(estimator: Any, x: Any) -> np.ndarray:
    x = x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x)
    check_shape(estimator, x.shape)
    check_pixels(estimator, x)
    return x.astype(np.float32, copy=False)


def real_classes(estimator: Any) -> int:
    """The number of classes, not counting a column for rejections."""
    return estimator.nb_classes - (getattr(estimator, "reject_class", None) is not None)


def class_indices(y: Any, nb_classes: int, nb_images: int) -> np.ndarray:
    """Labels given as (N,), (N, 1) or one row of scores an image, as int64 (N,)."""
    y = y.numpy(force=True) if isinstance(y, Tensor) else np.asarray(y)
    if y.ndim not in (1, 2) or len(y) != nb_images:
        raise ValueError(f"There are {nb_images} images, but the labels have shape {y.shape}. Give one label an image.")
    if y.dtype.kind not in "biuf" or not np.isfinite(y).all():
        raise ValueError("The labels must be class indices or one-hot rows, with no names or NaN among them.")
    if y.ndim == 2 and y.shape[1] > 1:
        # One more column is a consensus ensemble's, for rejections.
        if y.shape[1] not in (nb_classes, nb_classes + 1):
            raise ValueError(f"The one-hot labels have {y.shape[1]} columns, but the model has {nb_classes} classes.")
        if not y.any(1).all():
            raise ValueError(f"Row {int(y.any(1).argmin())} of the one-hot labels marks no class.")
        y = y.argmax(1)
    y = y.reshape(-1)
    wrong = (y < 0) | (y >= nb_classes) | (y != y.astype(np.int64))
    if wrong.any():
        raise ValueError(f"Label {y[wrong][0]} is no class of the model: use whole numbers from 0 to {nb_classes - 1}.")
    return y.astype(np.int64)
