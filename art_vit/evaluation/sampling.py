"""Which images a worst case is measured on, in which order and in which groups."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from art_vit.errors import UserError
from art_vit.estimators.inputs import checked_images
from art_vit.estimators.interface import Classifier
from art_vit.estimators.training import Images
from art_vit.randomness import derive_seed
from art_vit.threats.changes import GREY_LEVELS

# The regression attacks learn from all the images of one call, and are weaker on fewer than this.
ENOUGH_TO_LEARN = 32
# A requirement settles, and a limit stops, between shards. Small images are cheap, and fewer of them are right.
_USUAL_SHARD = 64
_SHARD_OF_SMALL_IMAGES = 128
_SMALL_IMAGE = 3 * 96 * 96
# What the attacks hold at their peak for each value of an image, and what a shard may take.
_BYTES_PER_VALUE = 85
_BYTES_PER_SHARD = 4 * 10**9
_READ_AT_ONCE = 16


class Sample(NamedTuple):
    """`order` has the indices of distinct images. `nb_copies` further images were passed over as copies of those."""

    order: np.ndarray
    nb_copies: int


def sample_of(estimator: Classifier, x: np.ndarray | Images, seed: int, count: int | None = None) -> Sample:
    """At most `count` distinct images, chosen at random. Any first few of them are a fair sample too."""
    if not len(x):
        raise UserError("There is no image to attack. Give at least one.")
    shuffled = np.random.default_rng(derive_seed(seed, "images")).permutation(len(x))
    wanted = len(x) if count is None else count
    chosen: dict[str, int] = {}
    nb_read = 0
    while len(chosen) < wanted and nb_read < len(x):
        indices = shuffled[nb_read : nb_read + min(_READ_AT_ONCE, wanted - len(chosen))]
        nb_read += len(indices)
        for index, key in zip(indices, image_keys(estimator, x[indices]), strict=True):
            chosen.setdefault(key, index)
    return Sample(np.array([chosen[key] for key in shuffled_keys(list(chosen), seed)]), nb_read - len(chosen))


def image_keys(estimator: Classifier, x: np.ndarray) -> list[str]:
    """Equal for images that are equal at 8 bits."""
    x = checked_images(estimator, x)
    if estimator.clip_values is not None and np.isfinite(estimator.clip_values).all():
        low, high = estimator.clip_values
        x = np.rint((x - low) / (high - low) * GREY_LEVELS).astype(np.int16)
    return [hashlib.sha256(np.ascontiguousarray(image).data).hexdigest() for image in x]


def shuffled_keys(keys: Sequence[str], seed: int) -> list[str]:
    """A random order that follows from the images and the seed, and not from the order in which they came."""
    return sorted(keys, key=lambda key: derive_seed(seed, key))


def shard_size(nb_images: int, input_shape: Sequence[int]) -> int:
    """Even groups, as large as the attacks gain from and as memory allows."""
    usual = _SHARD_OF_SMALL_IMAGES if math.prod(input_shape) <= _SMALL_IMAGE else _USUAL_SHARD
    return math.ceil(nb_images / math.ceil(nb_images / min(usual, most_images(input_shape))))


def most_images(input_shape: Sequence[int]) -> int:
    """How many images the attacks can hold in memory together."""
    return max(1, _BYTES_PER_SHARD // (_BYTES_PER_VALUE * math.prod(input_shape)))
