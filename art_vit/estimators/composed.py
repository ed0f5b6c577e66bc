"""Estimators that are made of other estimators."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.inputs import layout_of
from art_vit.estimators.interface import Classifier, Estimator
from art_vit.estimators.scores import verdicts
from art_vit.estimators.shipping import ShippableClassifier


class ComposedModule(nn.Module):
    """A module that runs whole estimators. They are no children, so ART's and torchattacks' switches stop here."""

    def __init__(self, estimators: list[Any]) -> None:
        super().__init__()
        self.estimators = estimators
        self.training = False

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        # torchattacks takes its device from the first parameter, and a model may have none.
        yield "device", nn.Parameter(torch.empty(0, device=device_of(self.estimators[0])), requires_grad=False)


def device_of(estimator: Classifier) -> torch.device:
    return estimator.device if isinstance(estimator, TensorClassifier) else torch.device("cpu")


def outputs(estimator: TensorClassifier, x: Tensor) -> Tensor:
    """As in ART, gradients skip the postprocessors and queries do not."""
    return estimator.logits(x) if torch.is_grad_enabled() and x.requires_grad else estimator.scores(x)


class ComposedClassifier(ShippableClassifier):
    """Takes its images as the first of its parts does, and has no weights or layers of its own."""

    def __init__(self, module: ComposedModule, loss: nn.Module, input_shape: tuple[int, ...], nb_classes: int) -> None:
        first = module.estimators[0]
        super().__init__(
            module,
            loss,
            input_shape,
            nb_classes,
            channels_first=layout_of(first),
            clip_values=first.clip_values,
            preprocessing=None,
            device_type=getattr(first, "device_type", "cpu"),
            device=device_of(first),
        )
        if isinstance(first, Estimator):
            self._describe_like(first)

    def predict_labels(self, x: np.ndarray, batch_size: int = 128) -> np.ndarray:
        """The class of each image, or −1 where there is no answer."""
        return verdicts(self.predict(x, batch_size), self.reject_class)

    @property
    def dtype(self) -> torch.dtype:
        dtypes = [getattr(part, "dtype", torch.float32) for part in self.model.estimators]
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    def fit(self, x: np.ndarray, y: np.ndarray, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no weights of its own. Fit the classifiers in it.")

    def get_activations(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no layers of its own. Ask a classifier in it.")
