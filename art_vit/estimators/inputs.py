"""Checks of the images and labels that users pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_vit.checks import check_count
from art_vit.errors import UserError
from art_vit.estimators.interface import Classifier
from art_vit.plurals import counted
from art_vit.portable.images import clip_bounds as clip_bounds

REJECTED = -1
_ONE_LABEL = "Give one class for each image: multi-label data is not supported."


def to_tensor(x: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """As float32 on `device`. The result may share memory with `x`."""
    if not isinstance(x, Tensor):
        x = torch.from_numpy(np.require(x, np.float32, ["C", "W"]))
    return x.to(device, torch.float32)


def in_batches(x: np.ndarray | Tensor, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    check_count("batch_size", batch_size)
    return (to_tensor(x[start : start + batch_size], device) for start in range(0, len(x), batch_size))


def layout_of(estimator: Classifier) -> bool:
    """Whether the channels come first. ART's black boxes do not say, so there the shorter axis is taken for them."""
    return getattr(estimator, "channels_first", estimator.input_shape[0] <= estimator.input_shape[-1])


def image_size(estimator: Classifier) -> tuple[int, ...]:
    """The height and the width of its images."""
    return estimator.input_shape[1:] if layout_of(estimator) else estimator.input_shape[:2]


def check_shape(estimator: Classifier, shape: tuple[int, ...]) -> None:
    expected = tuple(estimator.input_shape)
    if tuple(shape[1:]) in getattr(estimator, "input_shapes", [expected]):
        return
    if tuple(shape) == expected:
        cure = "Add a batch axis, as in `x[None]`."
    elif sorted(shape[1:]) == sorted(expected):
        cure = "The axes are in another order: transpose the images, or check `channels_first`."
    else:
        cure = "Resize the images, or correct `input_shape`."
    raise UserError(f"The estimator takes images of shape (N, {', '.join(map(str, expected))}), not {shape}. {cure}")


@contextmanager
def explaining_shape(estimator: Classifier, shape: tuple[int, ...]) -> Iterator[None]:
    """As in ART, a model may take other shapes than `input_shape`. If it fails on one, name that as the cause."""
    try:
        yield
    except (RuntimeError, ValueError, AssertionError, IndexError):
        check_shape(estimator, tuple(shape))
        raise


def check_pixels(estimator: Classifier, x: np.ndarray | Tensor, tolerance: float = 1e-5) -> None:
    """Require finite values inside `clip_values`, give or take `tolerance` of their span."""
    if not len(x):
        return
    least, most = map(float, x.detach().aminmax() if isinstance(x, Tensor) else (x.min(), x.max()))
    if not np.isfinite([least, most]).all():
        raise UserError("The images hold NaN or infinite values. Check how they were read and scaled.")
    if estimator.clip_values is None:
        return
    low = float(np.min(estimator.clip_values[0]))
    high = float(np.max(estimator.clip_values[1]))
    slack = tolerance * (high - low)
    if least < low - slack or most > high + slack:
        if least >= 0 and most > 20 * high:
            cure = "They look like 0…255: divide them by 255."
        elif least < 0 <= low:
            cure = "They look normalised: pass the pixels and give mean and std as `preprocessing`."
        else:
            cure = "Scale or clip them."
        raise UserError(
            f"The images range from {least:.6g} to {most:.6g}, outside `clip_values` ({low:g}, {high:g}). {cure} "
            "If the model does take such values, pass their range as `clip_values`, or None."
        )


def checked_images(estimator: Classifier, x: Any) -> np.ndarray:
    """The images as float32, if their shape and range fit. Call it wherever a figure is made or a model is trained."""
    x = x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x)
    check_shape(estimator, x.shape)
    check_pixels(estimator, x)
    return x.astype(np.float32, copy=False)


def real_classes(estimator: Classifier) -> int:
    """The number of classes, not counting a column for rejections or for answers that name no known class."""
    extra = [getattr(estimator, name, None) for name in ("reject_class", "other_class")]
    return estimator.nb_classes - sum(column is not None for column in extra)


def one_hot(labels: np.ndarray, nb_classes: int) -> np.ndarray:
    """Class indices (N,) as float32 rows (N, nb_classes)."""
    return (np.asarray(labels)[:, None] == np.arange(nb_classes)).astype(np.float32)


def check_one_label_each(rows: np.ndarray) -> None:
    """Refuse rows of zeros and ones that mark several classes. Soft labels and scores pass."""
    several = ((rows == 0) | (rows == 1)).all(1) & (rows.sum(1) > 1)
    if several.any():
        raise UserError(f"Row {int(several.argmax())} of the labels marks several classes. {_ONE_LABEL}")


def label_array(y: Any) -> np.ndarray:
    """Labels from a tensor, a list or an array of any type, objects included, as an array of numbers."""
    if isinstance(y, Tensor):
        y = y.numpy(force=True)
    elif getattr(y, "dtype", None) == np.dtype(object):
        y = y.tolist()
    if isinstance(y, list | tuple) and len({np.shape(label) for label in y}) > 1:
        raise UserError(f"Some images have more labels than others. {_ONE_LABEL}")
    y = np.asarray(y)
    if y.dtype.kind not in "biuf" or not np.isfinite(y).all():
        raise UserError("The labels must be class indices or one-hot rows, with no names or NaN among them.")
    return y


def class_indices(y: Any, nb_classes: int, nb_images: int) -> np.ndarray:
    """Labels given as (N,), (N, 1) or one row of scores an image, as int64 (N,)."""
    y = label_array(y)
    if y.ndim not in (1, 2) or len(y) != nb_images:
        raise UserError(
            f"The labels have shape {y.shape}, which does not fit {counted(nb_images, 'image')}. Give one label for "
            "each image."
        )
    if y.ndim == 2 and y.shape[1] > 1:
        # One more column is a consensus ensemble's, for rejections.
        if y.shape[1] not in (nb_classes, nb_classes + 1):
            raise UserError(
                f"The one-hot labels have {y.shape[1]} columns, but the model has {nb_classes} classes. {_ONE_LABEL}"
            )
        check_one_label_each(y)
        if not y.any(1).all():
            raise UserError(f"Row {int(y.any(1).argmin())} of the one-hot labels marks no class.")
        y = y.argmax(1)
    y = y.reshape(-1)
    wrong = (y < 0) | (y >= nb_classes) | (y != y.astype(np.int64))
    if wrong.any():
        raise UserError(
            f"Label {y[wrong][0]} is not a class of the model: use whole numbers from 0 to {nb_classes - 1}."
        )
    return y.astype(np.int64)
