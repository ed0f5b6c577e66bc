"""Which images train, in what order, and how they are augmented."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.data.selection import select_balanced
from art_vit.randomness import derive_seed

# A class of a few images would otherwise be learnt by heart.
MOST_REPEATS = 10


def limited(classes: np.ndarray, max_images: int | None, seed: int) -> np.ndarray:
    """The positions of at most `max_images` images, with the classes as even as they can be."""
    if max_images is None:
        return np.arange(len(classes))
    return np.sort(select_balanced(classes, max_images, derive_seed(seed, "limit")))


def held_out_of(positions: np.ndarray, classes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` of the positions. Each class gives its share, since an even choice could take all of a rare class."""
    shuffled = np.random.default_rng(derive_seed(seed, "held out")).permutation(positions)
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    return np.sort(by_class[(2 * np.arange(count) + 1) * len(positions) // (2 * count)])


class Batches:
    """The positions of each step's images. They follow from the seed and the step alone, so training can resume.

    :param classes: The class of each of the positions, if all classes are to come equally often.
    """

    def __init__(self, positions: np.ndarray, batch_size: int, seed: int, classes: np.ndarray | None = None) -> None:
        self._positions = positions
        self._seed = seed
        self._classes = classes
        # Even batches, since a last one of a single image breaks batch normalisation.
        self.per_epoch = max(1, min(math.ceil(len(positions) / batch_size), len(positions) // min(2, batch_size)))
        self._epoch = -1

    def at(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            generator = np.random.default_rng(derive_seed(self._seed, "order", epoch))
            chosen = self._positions if self._classes is None else self._evened(self._classes, generator)
            self._batches = np.array_split(generator.permutation(chosen), self.per_epoch)
            self._epoch = epoch
        return self._batches[position]

    def _evened(self, classes: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """As many positions, in which a rare class repeats and a common one is sampled, by systematic resampling."""
        sizes = np.bincount(classes)
        order = generator.permutation(len(classes))
        ends = np.minimum(sizes.max() / sizes[classes[order]], MOST_REPEATS).cumsum()
        marks = (np.arange(len(classes)) + 0.5) * ends[-1] / len(classes)
        return self._positions[order[np.searchsorted(ends, marks)]]


def augmented(x: Tensor, channels_first: bool, shift: int, mirror: bool) -> Tensor:
    """Move each image by up to `shift` pixels, and with `mirror` flip half of them."""
    x = x if channels_first else x.movedim(3, 1)
    B, _, H, W = x.shape
    padded = F.pad(x, (shift,) * 4, mode="reflect")
    offsets = torch.randint(2 * shift + 1, (B, 2)).tolist()
    x = torch.stack(
        [image[:, top : top + H, left : left + W] for image, (top, left) in zip(padded, offsets, strict=True)]
    )
    if mirror:
        x = torch.where(torch.rand(B, 1, 1, 1).to(x.device) < 0.5, x.flip(3), x)
    return x if channels_first else x.movedim(1, 3)
