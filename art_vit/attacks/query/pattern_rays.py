"""RayS on a ViT's grid of patches, with textures and other images' directions as fresh starts."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.attacks.base import DEFAULT_EPS
from art_vit.attacks.dct import cosine_waves
from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.patch_waves import usual_patch_size
from art_vit.attacks.query.query_attack import QueryAttack
from art_vit.attacks.query.rays import attempt_along, finish_along
from art_vit.attacks.query.search import LabelSearch, Search
from art_vit.attacks.query.selection import put
from art_vit.attacks.settings import Positive, with_settings
from art_vit.threats.geometry import per_image

# The steps that try whole new directions. Flat colours come first, since no flip leads back to them from a texture.
_TEXTURE_STEPS = range(24, 40)
_BORROWING_STEPS = range(40, 52)
# The share by which the largest flip, or a new direction, must shorten the radius. It doubles while answers stay wrong.
_GAIN_OF_A_FLIP = 0.04
_GAIN_OF_A_START = 0.1
_LARGEST_GAIN = 0.4


@register_attack("PatternRayS")
@with_settings
class PatternRayS(QueryAttack):
    """Flips ever smaller squares of a sign vector, and keeps a flip that still fools the model at a shorter radius.

    After the first flips it tries stripes, waves that repeat in each patch, and the directions of the call's other
    images. Models of photographs mind such textures far more than the flat colours of
    [RayS](https://arxiv.org/abs/2006.12792). It reads labels only. Where it fails, it returns its best direction at
    `eps`.

    :param max_iter: The steps, of one query each.
    """

    declaration = replace(QueryAttack.declaration, probes_leave_radius=True)
    norm = np.inf

    eps: Positive = DEFAULT_EPS

    def _search(self, search: LabelSearch) -> Tensor:
        squares = _squares(*search.clean.shape[1:]).to(search.device)
        signs = torch.ones_like(search.clean, dtype=torch.int8)
        radius = torch.full_like(search.distance, search.span)
        gain = torch.full_like(radius, _GAIN_OF_A_START)
        flips = torch.zeros_like(search.first_success)
        # After a wrong answer, an image keeps its direction and only shortens the radius.
        is_shortening = torch.ones_like(search.done)
        for step in self._iterations():
            ids = search.active(search.first_success < 0)
            if not len(ids):
                break
            own = signs[ids]
            keeps = is_shortening[ids]
            is_start = step in _TEXTURE_STEPS or step in _BORROWING_STEPS
            if step in _TEXTURE_STEPS:
                other = _textures(search, len(ids), step)
            elif step in _BORROWING_STEPS:
                other = signs[search.integers(len(signs), len(ids))]
            else:
                square = squares[flips[ids] % len(squares)]
                other = _flipped(own, square)
                flips[ids] += ~keeps
            trial = torch.where(per_image(keeps, own), own, other)
            first_gain = _GAIN_OF_A_START if is_start else _GAIN_OF_A_FLIP * square[:, 3] / squares[0, 3]
            wanted = (2 * gain[ids]).clamp_max(_LARGEST_GAIN).where(keeps, first_gain)
            length = (radius[ids] * (1 - wanted)).clamp_min(search.eps)
            hit = attempt_along(search, ids, trial, length)
            put(signs, ids, hit, trial)
            put(radius, ids, hit, length)
            if is_start:
                flips[ids] *= ~hit
            gain[ids] = wanted
            is_shortening[ids] = hit
        return finish_along(search, signs)


def _squares(C: int, H: int, W: int) -> Tensor:
    """The channel, top, left and side of each flip. The sides are powers of two, as those of most patches are."""
    sides = [2**level for level in range(math.ceil(math.log2(max(H, W))), -1, -1)]
    axes = (
        [torch.arange(C), torch.arange(0, H, side), torch.arange(0, W, side), torch.tensor([side])] for side in sides
    )
    return torch.cat([torch.cartesian_prod(*each) for each in axes])


def _flipped(signs: Tensor, squares: Tensor) -> Tensor:
    channel, top, left, side = squares.T[:, :, None]
    channels, rows, columns = (torch.arange(size, device=signs.device) for size in signs.shape[1:])
    down = (channels == channel)[:, :, None] & ((rows >= top) & (rows < top + side))[:, None]
    across = (columns >= left) & (columns < left + side)
    return signs * (1 - 2 * down.to(torch.int8)[..., None] * across.to(torch.int8)[:, None, None])


def _textures(search: Search, n: int, step: int) -> Tensor:
    """Random stripes or small tiles, and at every other step one wave in all patches, with a random sign in each."""
    _, C, H, W = search.clean.shape
    patch = usual_patch_size(H, W)

    def tiles(channels: int, height: int, width: int) -> Tensor:
        signs = search.signs(n, channels, math.ceil(H / height), math.ceil(W / width))
        return F.interpolate(signs, scale_factor=(height, width))[..., :H, :W]

    if step % 2 == 0:
        small = math.ceil(patch / 4)
        return tiles(C, *[(H, 1), (small, small), (H, 1), (1, W)][step // 2 % 4]).to(torch.int8)
    waves = torch.where(cosine_waves(patch, search.device)[: math.ceil(patch / 2)] < 0, -1, 1)
    down, across = (
        waves[search.integers(len(waves), n)].repeat(1, math.ceil(size / patch))[:, :size] for size in (H, W)
    )
    pattern = search.signs(n, C, 1, 1) * down[:, None, :, None] * across[:, None, None, :]
    return (pattern * tiles(1, patch, patch)).to(torch.int8)
