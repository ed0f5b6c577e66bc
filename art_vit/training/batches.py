"""Which images train, in what order, and how they are augmented."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.checks import check_count
from art_vit.data.selection import select_balanced
from art_vit.randomness import derive_seed


def limited(classes: np.ndarray, max_images: int | None, seed: int) -> np.ndarray:
    """The positions of at most `max_images` images, with the classes as even as they can be."""
    if max_images is None:
        return np.arange(len(classes))
    check_count("max_images", max_images)
    return np.sort(select_balanced(classes, max_images, derive_seed(seed, "limit")))


def split_off(positions: np.ndarray, classes: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions that train, and `count` that are held out.

    Each class gives its share. An even choice would take all of a rare class out of training.
    """
    shuffled = np.random.default_rng(derive_seed(seed, "held out")).permutation(positions)
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    held_out = np.sort(by_class[(2 * np.arange(count) + 1) * len(positions) // (2 * count)])
    return np.setdiff1d(positions, held_out), held_out


class Batches:
    """The positions of each step's images. They follow from the seed and the step alone, so training can resume."""

    def __init__(self, positions: np.ndarray, batch_size: int, seed: int) -> None:
        self._positions = positions
        self._seed = seed
        # Even batches, since a last one of a single image breaks batch normalisation.
        self.per_epoch = max(1, min(math.ceil(len(positions) / batch_size), len(positions) // min(2, batch_size)))
        self._epoch = -1

    def at(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            order = np.random.default_rng(derive_seed(self._seed, "order", epoch)).permutation(self._positions)
            self._epoch, self._batches = epoch, np.array_split(order, self.per_epoch)
        return self._batches[position]


def augmented(x: Tensor, channels_first: bool) -> Tensor:
    x = x if channels_first else x.movedim(3, 1)
    (B, _, H, W) = x.shape
    reach = min(x.shape[2:]) // 8
    padded = F.pad(x, (reach,) * 4, mode="reflect")
    offsets = torch.randint(2 * reach + 1, (B, 2)).tolist()
    x = torch.stack(
        [image[:, top : top + H, left : left + W] for image, (top, left) in zip(padded, offsets, strict=True)]
    )
    x = torch.where(torch.rand(B, 1, 1, 1).to(x.device) < 0.5, x.flip(3), x)
    return x if channels_first else x.movedim(1, 3)
