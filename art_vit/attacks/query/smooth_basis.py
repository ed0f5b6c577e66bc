"""The changes of an image to which a model still reacts when it is averaged over shifts and flips."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.attacks.dct import cosine_waves

# Larger images are treated at this side, and all lengths and frequencies below are in its pixels.
_SIDE = 32


class _Family(NamedTuple):
    """A pattern times each cosine wave below `highest`. Its prior variance is `weight`, and half that at `half_at`."""

    highest: float
    weight: float
    half_at: float


_BRIGHTNESS = _Family(highest=13, weight=0.4, half_at=6)
_COLOUR = _Family(highest=8, weight=1.0, half_at=2.5)
# Sharpening or blurring the image's own edges, by the standard deviation of the blur before they are found.
_EDGES = {0.7: _Family(highest=5, weight=0.7, half_at=2), 2.0: _Family(highest=4, weight=0.4, half_at=2)}


class SmoothBasis:
    """A few hundred changes of one image (C, H, W): smooth fields of brightness, of colour and of sharpness.

    Each is scaled by its prior standard deviation, so coefficients of variance 1 give a mean square near 1.
    """

    def __init__(self, image: Tensor) -> None:
        C, H, W = image.shape
        self._size = (H, W)
        self._shape = (C, min(H, _SIDE), min(W, _SIDE))
        rows, columns = (cosine_waves(side, image.device) for side in self._shape[1:])
        down, across = (torch.arange(float(side), device=image.device) for side in self._shape[1:])
        frequency = torch.hypot(down[:, None], across)
        colours = cosine_waves(C, image.device)[:, :, None, None].expand(C, *self._shape)
        patterns = [(colours[0], _BRIGHTNESS)]
        patterns += [(colours[c], _COLOUR._replace(weight=_COLOUR.weight / c)) for c in range(1, C)]
        spectrum = rows @ F.adaptive_avg_pool2d(image, self._shape[1:]).mean(0) @ columns.T
        angles = (math.pi * down[:, None] / len(down), math.pi * across / len(across))
        for blur, family in _EDGES.items():
            blurred = spectrum * torch.exp(-(blur**2) * (angles[0] ** 2 + angles[1] ** 2) / 2)
            for angle in angles:
                # The second difference along one axis, squashed so that faint edges count too.
                edges = rows.T @ (blurred * (1 - angle.cos())) @ columns
                patterns.append(((edges / _root_mean_square(edges)).tanh().expand(self._shape), family))
        parts = []
        for pattern, family in patterns:
            i, j = (frequency < family.highest).nonzero().unbind(1)
            deviations = (family.weight / (1 + (frequency[i, j] / family.half_at) ** 2)).sqrt()
            fields = (deviations[:, None] * rows[i])[:, None, :, None] * columns[j][:, None, None, :]
            parts.append((fields * (pattern / _root_mean_square(pattern))).flatten(1))
        self._changes = torch.cat(parts)
        self._changes /= _root_mean_square(self._changes) * math.sqrt(len(self._changes))

    def __len__(self) -> int:
        return len(self._changes)

    def pixels(self, coefficients: Tensor) -> Tensor:
        """From coefficients (n, len(self)) to changes (n, C, H, W)."""
        small = (coefficients @ self._changes).view(-1, *self._shape)
        return small if self._size == self._shape[1:] else F.interpolate(small, self._size, mode="bilinear")

    def products(self, changes: Tensor) -> Tensor:
        """The inner products (n, len(self)) of changes with the basis."""
        small = changes if self._size == self._shape[1:] else F.adaptive_avg_pool2d(changes, self._shape[1:])
        return small.flatten(1) @ self._changes.T


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean().sqrt().clamp_min(1e-12)
