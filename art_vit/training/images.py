"""The images of one training: read once to check them, and split into those that train and those that are held out."""

import hashlib
import math

import numpy as np
from torch import Tensor

from art_vit.data.selection import select_balanced
from art_vit.errors import UserError
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.inputs import checked_images, class_indices
from art_vit.estimators.training import Images
from art_vit.evaluation.sampling import image_keys
from art_vit.plurals import counted
from art_vit.progress import progress
from art_vit.training.batches import held_out_of, limited
from art_vit.training.settings import Settings

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 256
_READ_AT_ONCE = 64
_QUIET_SECONDS = 3


class TrainingImages:
    """`used`, `training` and `held_out` are positions in `x`. No copy of a held-out image trains.

    :ivar classes: Each image's label, or zeros where there are none.
    :ivar keys: The `image_keys` of the images that are used.
    """

    def __init__(
        self, classifier: VisionClassifier, x: Images, y: np.ndarray | None, settings: Settings, verbose: bool
    ) -> None:
        if not len(x):
            raise UserError("There are no images to train on.")
        self.x = checked_images(classifier, x) if isinstance(x, np.ndarray | Tensor) else x
        self._classifier = classifier
        self._seed = settings.seed
        self.has_labels = y is not None
        self.classes = np.zeros(len(x), np.int64) if y is None else class_indices(y, classifier.nb_classes, len(x))
        self.used = limited(self.classes, settings.max_images, settings.seed)
        self.keys = keys_of(classifier, self.x, self.used, verbose)
        self.held_out = self.used[:0]
        if settings.change is not None:
            distinct = np.sort(self.used[np.unique(self.keys, return_index=True)[1]])
            count = settings.held_out or min(_MOST_HELD_OUT, math.ceil(len(distinct) * _HELD_OUT_SHARE))
            if count >= len(distinct):
                raise UserError(
                    f"Holding out {count} of {counted(len(distinct), 'distinct image')} leaves none to train on. "
                    "Lower `held_out`, or give more images."
                )
            self.held_out = held_out_of(distinct, self.classes, count, settings.seed)
        self.training = self.used[~np.isin(self.keys, self.keys[np.isin(self.used, self.held_out)])]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.keys.tobytes() + self.classes.tobytes()).hexdigest()

    def read(self, positions: np.ndarray) -> np.ndarray:
        return checked_images(self._classifier, self.x[positions])

    def sample(self, count: int) -> np.ndarray:
        """The positions of some training images, with even classes."""
        return self.training[select_balanced(self.classes[self.training], count, self._seed)]


def keys_of(classifier: VisionClassifier, x: Images, positions: np.ndarray, verbose: bool) -> np.ndarray:
    """Read these images, check their shape and range, and return what tells them apart."""
    keys: list[str] = []
    with progress(None, "Reading", total=len(positions), unit="image", delay=_QUIET_SECONDS, verbose=verbose) as bar:
        for part in np.array_split(positions, math.ceil(len(positions) / _READ_AT_ONCE)):
            keys += image_keys(classifier, x[part])
            bar.update(len(part))
    return np.array(keys, "S")
