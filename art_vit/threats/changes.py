"""The changes that an attacker may make to an image."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from art_vit.checks import check_number
from art_vit.errors import UserError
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


def usual_radius(norm: float, input_shape: Sequence[int]) -> float:
    """8/255 in L∞. In L2 it is 5 at 3×224×224, and the same change per pixel at other sizes."""
    if norm == 1:
        raise UserError("The L1 norm has no default radius. Give `eps`.")
    return float(f"{5 * math.sqrt(math.prod(input_shape) / (3 * 224 * 224)):.2g}") if norm == 2 else 8 / GREY_LEVELS


def change_of(change: Change | None, eps: float | None, norm: Any = None) -> Change:
    """The change that a caller gave, in full or by its shorthand."""
    if change is None and eps is not None:
        return Ball(eps, math.inf if norm is None else norm)
    if not isinstance(change, Change) or eps is not None or norm is not None:
        raise UserError("Give either the radius as `eps`, with its `norm`, or a `Change` as `change`.")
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
