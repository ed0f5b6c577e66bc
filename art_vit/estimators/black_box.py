"""The base of the classifiers that answer queries and have no gradients."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from art.estimators.classification import ClassifierMixin
from art.estimators.estimator import BaseEstimator, NeuralNetworkMixin

from art_vit.checks import check_count
from art_vit.errors import UserError
from art_vit.estimators.consistency import watched
from art_vit.estimators.inputs import check_shape
from art_vit.estimators.interface import Estimator

# Attacks probe a little outside 0…1, but never this far.
_FAR_TOO_BRIGHT = 20


def to_8_bits(x: np.ndarray) -> np.ndarray:
    """Round pixels in 0…1 to 256 levels. Those outside are clipped, as in an image file."""
    if not np.isfinite(x).all() or x.max(initial=0) > _FAR_TOO_BRIGHT:
        raise UserError(
            "The images hold NaN or values far above 1, which 8 bits cannot carry. If they are in 0…255, divide them "
            "by 255."
        )
    return np.rint(x.clip(0, 1) * 255).astype(np.uint8)


def printable(text: str) -> str:
    """Write control characters as escapes, so that text from a server or a file cannot steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class QueryOnlyClassifier(Estimator, ClassifierMixin, NeuralNetworkMixin, BaseEstimator):
    """Takes images (N, C, H, W) in 0…1. ART's Square and SimBA ask for the `NeuralNetworkMixin`."""

    estimator_params = ["preprocessing_defences", "postprocessing_defences"]
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, input_shape: tuple[int, ...], nb_classes: int) -> None:
        super().__init__(model=None, clip_values=(0.0, 1.0), preprocessing=None, channels_first=True)
        self._input_shape = input_shape
        self.nb_classes = nb_classes

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._input_shape

    @property
    def is_deterministic(self) -> bool:
        """Finding out would cost calls."""
        return False

    def predict(self, x: np.ndarray, batch_size: int = 128, **kwargs: Any) -> np.ndarray:
        check_count("batch_size", batch_size)
        check_shape(self, x.shape)
        if not len(x):
            return np.zeros((0, self.nb_classes), np.float32)

        def answer(images: np.ndarray) -> np.ndarray:
            prepared, _ = self._apply_preprocessing(images, None, fit=False)
            return self._apply_postprocessing(self._scores(prepared, batch_size), fit=False)

        return watched(self, answer, x.astype(np.float32, copy=False))

    @abstractmethod
    def _scores(self, x: np.ndarray, batch_size: int) -> np.ndarray:
        """One float32 row for each image."""

    def fit(self, x: np.ndarray, y: Any, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} only answers queries, and cannot be trained.")

    def get_activations(self, x: np.ndarray, layer: int | str, batch_size: int, framework: bool = False) -> np.ndarray:
        raise NotImplementedError(f"{type(self).__name__} only answers queries, and shows no layers.")
