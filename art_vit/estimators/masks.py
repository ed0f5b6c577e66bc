"""Masks of which at least one hides a sticker wholly, wherever it lies."""

import itertools
import math

import torch
from torch import Tensor

from art_vit.checks import check_count
from art_vit.errors import UserError

MASKS_PER_SIDE = 4
_MOST_MASKS_PER_SIDE = 32


def covering_masks(
    size: tuple[int, ...], sticker: int, masks_per_side: int = MASKS_PER_SIDE, patch: tuple[int, int] = (1, 1)
) -> Tensor:
    """Rectangles of one size (Xiang et al. 2022, section 3.4, https://arxiv.org/abs/2108.09135).

    :param size: The image's height and width.
    :param sticker: The side of the square to hide, in pixels.
    :param masks_per_side: At most so many. More masks are smaller.
    :param patch: The height and width of a ViT's patches. Each mask is then made of whole patches.
    :return: (M, H, W), True where a pixel is hidden.
    """
    check_count("sticker", sticker)
    check_count("masks_per_side", masks_per_side)
    if sticker > min(size):
        raise UserError(f"A sticker of {sticker} px does not fit into images of {size[0]}×{size[1]} px.")
    if masks_per_side > _MOST_MASKS_PER_SIDE:
        raise UserError(f"`masks_per_side` may be at most {_MOST_MASKS_PER_SIDE}, not {masks_per_side}.")
    rows, columns = (_bands(length, sticker, masks_per_side, cell) for length, cell in zip(size, patch, strict=True))
    return torch.stack([row[:, None] & column for row, column in itertools.product(rows, columns)])


def _bands(length: int, sticker: int, count: int, cell: int) -> list[Tensor]:
    """The masks along one axis, which is cut into cells of `cell` pixels."""
    nb_cells = math.ceil(length / cell)
    # A sticker touches most cells when it starts on the last pixel of one.
    touched = min(nb_cells, math.ceil((sticker - 1) / cell) + 1)
    stride = math.ceil((nb_cells - touched + 1) / count)
    width = touched + stride - 1
    last = nb_cells - width
    cells = torch.arange(length) // cell
    return [(start <= cells) & (cells < start + width) for start in (*range(0, last, stride), last)]
