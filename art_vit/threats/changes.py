"""The changes that an attacker may make to an image."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional

from art_vit.checks import check_count, check_number
from art_vit.errors import UserError
from art_vit.estimators.inputs import image_size, layout_of
from art_vit.threats.geometry import norm_order, project, within_radius

GREY_LEVELS = 255
# Of the largest pixel value: what float32 loses in a few operations.
_ROUNDING = 1e-5


class Change(ABC):
    """A set of allowed changes. The pixel range is enforced apart from it.

    A kind of your own needs `project`, `describe` and `attacks`. Keep its settings as attributes.
    """

    @abstractmethod
    def project(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """For each image of `x`, an allowed example near the one in `x_adv`. An allowed example stays as it is."""

    @abstractmethod
    def describe(self) -> str:
        """Completes "an attacker who may", as in "brighten each image by up to 0.2"."""

    def attacks(self, threat_model: str, estimator: Any, max_queries: int) -> dict[str, Any]:
        """The ART attacks on `estimator` that need just this threat model's access, by name.

        Those of an attacker who has less are added to them. Under `public_weights` the estimator is the undefended
        model.
        """
        return {}

    def on(self, estimator: Any) -> Self:
        """The same change, for the images of this estimator."""
        return self

    def measure(self, x: np.ndarray, x_adv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each example's distance from its image, and whether it is allowed. By default the distance is L∞."""
        moved = distances(x_adv, self.project(x, x_adv), math.inf)
        return distances(x, x_adv, math.inf), moved <= _ROUNDING * pixel_scale(x)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


@dataclass(frozen=True)
class Ball(Change):
    """Any change of length at most `eps` in `norm`. The arguments `eps=` and `norm=` are shorthand for it."""

    eps: float
    norm: float = math.inf

    def __post_init__(self) -> None:
        check_number("eps", self.eps)
        object.__setattr__(self, "eps", float(self.eps))
        object.__setattr__(self, "norm", norm_order(self.norm))

    def __str__(self) -> str:
        levels = self.eps * GREY_LEVELS
        in_levels = self.norm == math.inf and self.eps < 1 and abs(levels - round(levels)) < 1e-9
        return f"{norm_text(self.norm)} " + (f"{levels:.0f}/{GREY_LEVELS}" if in_levels else f"{self.eps:.4g}")

    def describe(self) -> str:
        if self.norm == math.inf and self.eps <= 1:
            return f"change every pixel by up to {self.eps * GREY_LEVELS:.3g} of its {GREY_LEVELS} brightness levels"
        return f"change each image by a distance of up to {self}"

    def measure(self, x: np.ndarray, x_adv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distance = distances(x, x_adv, self.norm)
        return distance, within_radius(distance, self.eps, pixel_scale(x))

    def project(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        points, clean = (torch.tensor(each, dtype=torch.float64) for each in (x_adv, x))
        return project(points, clean, self.eps, self.norm).numpy()

    def per_pixel(self, nb_values: int) -> float:
        """The change of every value of an image that uses up the radius."""
        return self.eps / nb_values ** (1 / self.norm)


@dataclass(frozen=True)
class Sticker(Change):
    """Any pixels inside one square of `side` px, anywhere in the image. The argument `sticker=` is shorthand for it.

    An example's distance is the side of the smallest square that holds all its changed pixels.
    """

    side: int
    channels_first: bool = field(default=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_count("sticker", self.side)
        object.__setattr__(self, "side", int(self.side))

    def __str__(self) -> str:
        return f"a sticker of {self.side} px"

    def describe(self) -> str:
        return f"paint anything on one square of {self.side} × {self.side} pixels, anywhere in the image"

    def on(self, estimator: Any) -> Self:
        shape = estimator.input_shape
        if len(shape) != 3:
            raise UserError(f"A sticker needs images with channels, height and width, not of shape {tuple(shape)}.")
        height, width = image_size(estimator)
        if self.side > min(height, width) or self.side == height == width:
            raise UserError(
                f"A sticker of {self.side} px is too large for the model's images of {height} × {width} px. Its side "
                "counts the pixels of the images as the model takes them."
            )
        return replace(self, channels_first=layout_of(estimator))

    def measure(self, x: np.ndarray, x_adv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Exactly, since a proof says nothing of even the smallest change outside the square.
        is_changed = (x_adv != x).any(self._channels)
        side = np.maximum(_extent(is_changed.any(1)), _extent(is_changed.any(2)))
        return side.astype(float), side <= self.side

    def project(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """Keep the square in which the example has changed most."""
        energy = torch.tensor(np.square(x_adv - x, dtype=float).sum(self._channels))
        windows = functional.avg_pool2d(functional.avg_pool2d(energy, (self.side, 1), 1), (1, self.side), 1)
        tops, lefts = np.unravel_index(windows.flatten(1).argmax(1).numpy(), windows.shape[1:])
        is_kept = np.zeros(energy.shape, bool)
        for image, top, left in zip(is_kept, tops, lefts, strict=True):
            image[top : top + self.side, left : left + self.side] = True
        is_kept[self.measure(x, x_adv)[1]] = True
        return np.where(np.expand_dims(is_kept, self._channels), x_adv, x)

    @property
    def _channels(self) -> int:
        return 1 if self.channels_first else 3


def _extent(is_changed: np.ndarray) -> np.ndarray:
    """For each row, the length from its first True to its last."""
    length = is_changed.shape[1] - is_changed.argmax(1) - is_changed[:, ::-1].argmax(1)
    return np.where(is_changed.any(1), length, 0)


def usual_radius(norm: float, input_shape: Sequence[int]) -> float:
    """8/255 in L∞. In L2 it is 5 at 3×224×224, and the same change per pixel at other sizes."""
    if norm == 1:
        raise UserError("The L1 norm has no default radius. Give `eps`.")
    return float(f"{5 * math.sqrt(math.prod(input_shape) / (3 * 224 * 224)):.2g}") if norm == 2 else 8 / GREY_LEVELS


def change_of(change: Change | None, eps: float | None, norm: Any = None, sticker: int | None = None) -> Change:
    """The change that a caller gave, in full or by its shorthand."""
    is_ambiguous = sum(each is not None for each in (change, eps, sticker)) > 1 or (eps is None and norm is not None)
    if eps is not None and not is_ambiguous:
        return Ball(eps, math.inf if norm is None else norm)
    if sticker is not None and not is_ambiguous:
        return Sticker(sticker)
    if is_ambiguous or not isinstance(change, Change):
        raise UserError(
            "Give either the radius as `eps`, with its `norm`, or a sticker's side as `sticker`, or a `Change` as "
            "`change`."
        )
    return change


def distances(x: np.ndarray, x_adv: np.ndarray, norm: float) -> np.ndarray:
    """Image by image, so that only one is held in float64."""
    return np.array(
        [np.linalg.norm((new - old.astype(float)).ravel(), norm) for old, new in zip(x, x_adv, strict=True)]
    )


def pixel_scale(x: np.ndarray) -> float:
    return max(1.0, float(np.abs(x).max(initial=0)))


def norm_text(norm: float) -> str:
    return f"L{'∞' if norm == math.inf else int(norm)}"
