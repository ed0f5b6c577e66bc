"""Norms and projections, image by image."""

import math
from typing import Any

import torch
from torch import Tensor

from art_vit.errors import UserError


def norm_order(norm: Any) -> float:
    """ART's and torchattacks' spellings of a norm, as a number."""
    orders = {"inf": math.inf, "linf": math.inf, "2": 2.0, "l2": 2.0, "1": 1.0, "l1": 1.0}
    order = orders.get(str(norm).lower().removesuffix(".0"))
    if order is None:
        raise UserError(f'`norm` must be "inf", 2 or 1, not {norm!r}.')
    return order


def per_image(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))


def lengths(x: Tensor, order: float = 2) -> Tensor:
    return x.flatten(1).abs().amax(1) if order == math.inf else torch.linalg.vector_norm(x.flatten(1), order, dim=1)


def unit(x: Tensor, order: float = 2) -> Tensor:
    return x / per_image(lengths(x, order).clamp_min(1e-30), x)


def steepest(gradient: Tensor, order: float) -> Tensor:
    """The step of length 1 that gains most."""
    return gradient.sign() if order == math.inf else unit(gradient)


def within_radius(distance: Any, eps: float, scale: float = 1.0) -> Any:
    """For tensors or arrays, allowing for float32's rounding of pixels as large as `scale`."""
    return distance <= eps * (1 + 1e-5) + 1e-6 * scale


def project(points: Tensor, clean: Tensor, eps: float, order: float = math.inf) -> Tensor:
    """The nearest points within `eps` of `clean`."""
    delta = points - clean
    if order == math.inf:
        return clean + delta.clamp_(-eps, eps)
    if order == 2:
        return clean + delta * per_image((eps / lengths(delta).clamp_min(1e-30)).clamp_max(1), delta)
    # In L1 all values shrink by one amount: the largest at which the k biggest still use up the radius.
    sizes = delta.flatten(1).abs().sort(1, descending=True).values
    shrink = ((sizes.cumsum(1) - eps) / torch.arange(1, sizes.shape[1] + 1, device=sizes.device)).amax(1).clamp_min(0)
    return clean + delta.sign() * (delta.abs() - per_image(shrink, delta)).clamp_min(0)
