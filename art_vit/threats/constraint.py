"""What an attacker may do to an image."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from art.estimators.estimator import BaseEstimator
from numpy.typing import ArrayLike

from art_vit.checks import check_number
from art_vit.errors import UserError
from art_vit.threats.geometry import norm_order, project, within_radius

GREY_LEVELS = 255
# The shares of a change that are tried in turn, until its rounded form keeps to the radius.
_SHRINKING = (1, 0.95, 0.85, 0.7, 0.5, 0.25, 0)


@dataclass(frozen=True)
class Constraint:
    """An example lies within `eps` of its image in `norm`, between `low` and `high`, and differs only under `mask`."""

    eps: float
    norm: float = math.inf
    low: np.ndarray | float = -math.inf
    high: np.ndarray | float = math.inf
    mask: np.ndarray | None = None

    @classmethod
    def of(cls, estimator: BaseEstimator, eps: float, norm: object = math.inf, mask: ArrayLike | None = None) -> Self:
        """With the estimator's pixel range. `mask` is non-zero where pixels may change, for one image or for each."""
        check_number("eps", eps)
        low, high = (-math.inf, math.inf) if estimator.clip_values is None else estimator.clip_values
        return cls(float(eps), norm_order(norm), low, high, None if mask is None else np.asarray(mask) != 0)

    def __str__(self) -> str:
        return radius_text(self.eps, self.norm)

    @property
    def span(self) -> float:
        """The width of the pixel range; infinite where there is none."""
        return float(np.max(np.subtract(self.high, self.low)))

    def mask_for(self, x: np.ndarray) -> np.ndarray:
        try:
            return np.broadcast_to(True if self.mask is None else self.mask, x.shape)
        except ValueError:
            raise UserError(
                f"`mask` has shape {np.asarray(self.mask).shape}, which does not fit images of shape {x.shape}. Give "
                "one mask for all images, or one for each."
            ) from None

    def measure(self, x: np.ndarray, x_adv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each example's distance, and whether it keeps to the constraint but for rounding."""
        pairs = zip(x, x_adv, strict=True)
        distance = np.array([np.linalg.norm((new - old.astype(float)).ravel(), self.norm) for old, new in pairs])
        scale = max(1.0, float(np.abs(x).max(initial=0)))
        low, high = self._bounds(x)
        in_range = (x_adv >= low - 1e-6 * scale) & (x_adv <= high + 1e-6 * scale)
        return distance, within_radius(distance, self.eps, scale) & in_range.all(axis=tuple(range(1, x.ndim)))

    def project(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """A copy in which the examples that break the constraint are pulled back. NaN becomes the clean pixel."""
        x_adv, strays = np.array(x_adv, np.float32), ~self.measure(x, x_adv)[1]
        if strays.any():
            boxed = np.clip(np.where(np.isfinite(x_adv), x_adv, x), *self._bounds(x))
            points, clean = (torch.tensor(each[strays], dtype=torch.float64) for each in (boxed, x))
            x_adv[strays] = project(points, clean, self.eps, self.norm).numpy()
        return x_adv

    def round_to_8_bits(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """To the nearest grey level, or towards the clean image where that would leave the radius.

        A clean image that lies between the levels may have none within reach. It then stays as it is.
        """
        if not math.isfinite(self.span):
            raise UserError(
                "`as_png` rounds each pixel to one of 256 levels, so it needs the pixel range. Give the estimator "
                "`clip_values`."
            )
        step = np.subtract(self.high, self.low, dtype=float) / GREY_LEVELS
        free = self.mask_for(x)
        rounded = x.copy()
        is_open = np.ones(x.shape, bool)
        for share in _SHRINKING:
            levels = (x + share * (x_adv.astype(float) - x) - self.low) / step
            towards_clean = np.where(x_adv > x, np.floor(levels + 1e-3), np.ceil(levels - 1e-3))
            for chosen in levels.round(), towards_clean:
                candidate = np.where(free, chosen * step + self.low, x).astype(np.float32)
                if self.norm == math.inf:
                    fits = within_radius(np.abs(candidate - x), self.eps, self.span)
                else:
                    fits = self.measure(x, candidate)[1].reshape(-1, *[1] * (x.ndim - 1))
                rounded = np.where(is_open & fits, candidate, rounded)
                is_open = is_open & ~fits
                if not is_open.any():
                    return rounded
        return rounded

    def _bounds(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The clean image may itself lie a rounding error outside the range.
        free = self.mask_for(x)
        return np.where(free, np.minimum(self.low, x), x), np.where(free, np.maximum(self.high, x), x)


def norm_text(norm: float) -> str:
    return f"L{'∞' if norm == math.inf else int(norm)}"


def radius_text(eps: float, norm: float) -> str:
    return f"{norm_text(norm)} radius {eps:.4g}"
