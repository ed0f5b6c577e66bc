"""The base of the attacks with gradients that take a fixed number of steps on one batch after another."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.adapters.gradient_watch import gradient_errors
from art_vit.attacks.base import BaseAttack, given_mask, given_or_predicted_labels, refuse_unknown
from art_vit.estimators.gradients import differentiating
from art_vit.estimators.inputs import checked_images
from art_vit.estimators.views import as_tensor_classifier
from art_vit.portable.member import perturb_batches
from art_vit.progress import progress

Tick = Callable[[], object]
# From a batch's images, its labels and the pixels that may change, to its examples.
Perturb = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class BatchedAttack(BaseAttack):
    """Checks the input, forms the batches, shows the progress, and names a missing gradient."""

    _estimator_requirements = (PyTorchClassifier,)

    @differentiating()
    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        """Without `y`, the labels are the estimator's answers. Pixels stay as they are where `mask` is 0."""
        refuse_unknown(self, kwargs, mask=True)
        model = self._sized_for(np.shape(x)[1:])
        x = checked_images(model, x)
        free = given_mask(kwargs, x)
        labels = given_or_predicted_labels(self, x, y, model)
        total = math.ceil(len(x) / self.batch_size) * self.max_iter
        with progress(title=type(self).__name__, total=total, verbose=self.verbose) as bar, gradient_errors(self, x):
            perturb = self._perturb_function(bar.update)
            return perturb_batches(perturb, x, labels, free, device=model.device, size=self.batch_size)

    @abstractmethod
    def _perturb_function(self, tick: Tick) -> Perturb:
        """The attack on one batch, for all batches of a call. It calls `tick` after each of `max_iter` steps."""

    def _sized_for(self, shape: tuple[int, ...]) -> PyTorchClassifier:
        """The model that takes images of this shape."""
        return self.estimator

    def _check_params(self) -> None:
        super()._check_params()
        as_tensor_classifier(self.estimator)
