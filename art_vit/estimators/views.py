"""Any ART classifier, seen as a function on tensors."""

from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.defended_model import DefendedModel
from art_vit.estimators.inputs import REJECTED, to_tensor
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import check_one_score_per_class, check_scores


def _has_tensor_path(estimator: Any) -> bool:
    """A `predict` of the user's own may hold a defence or a counter, so it must not be bypassed."""
    stock = TensorClassifier if isinstance(estimator, TensorClassifier) else PyTorchClassifier
    return (
        isinstance(estimator, stock) and type(estimator).predict is stock.predict and "predict" not in vars(estimator)
    )


def as_tensor_classifier(estimator: Any) -> TensorClassifier:
    """One of our estimators, or a view of a stock `PyTorchClassifier` that shares its weights and processors."""
    if not _has_tensor_path(estimator):
        raise TypeError(
            f"This needs gradients through the whole estimator, but {type(estimator).__name__} is no PyTorchClassifier "
            "or has a `predict` of its own. Move that logic into the module or a preprocessor."
        )
    if isinstance(estimator, TensorClassifier):
        return estimator
    return _StockView(estimator)


class _StockView(VisionClassifier):
    def __init__(self, stock: PyTorchClassifier) -> None:
        defended = isinstance(stock.model, DefendedModel)
        super().__init__(
            stock.model.plain if defended else stock.model,
            stock.loss,
            stock.input_shape,
            stock.nb_classes,
            channels_first=stock.channels_first,
            clip_values=stock.clip_values,
            preprocessing=stock.preprocessing,
            device=stock.device,
        )
        # The very same objects, so that their random streams and counters run on.
        if defended:
            self._model._model = stock.model.eval()
        self.set_params(
            preprocessing_defences=stock.preprocessing_defences, postprocessing_defences=stock.postprocessing_defences
        )


class Answers:
    """What an estimator tells whoever queries it, postprocessors included."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator
        self._view = as_tensor_classifier(estimator) if _has_tensor_path(estimator) else None
        self.device = torch.device("cpu") if self._view is None else self._view.device
        self.nb_classes: int = estimator.nb_classes
        self.reject_class: int | None = getattr(estimator, "reject_class", None)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(self._view or self._estimator, "dtype", torch.float32)

    @property
    def is_deterministic(self) -> bool:
        return self._view is not None and self._view.is_deterministic

    def __call__(self, x: Tensor) -> Tensor:
        if self._view is not None:
            return check_one_score_per_class(self._view.scores(x))
        scores = self._estimator.predict(x.numpy().copy(), batch_size=len(x))
        return check_one_score_per_class(check_scores(to_tensor(np.array(scores), self.device)))

    def labels(self, x: np.ndarray, batch_size: int) -> np.ndarray:
        """One verdict for each image, taken in float32. A rejection is `REJECTED`."""
        with full_precision():
            batches = (to_tensor(x[start : start + batch_size], self.device) for start in range(0, len(x), batch_size))
            labels = np.concatenate([np.zeros(0, np.int64), *(self(b).argmax(1).numpy(force=True) for b in batches)])
        return np.where(labels == self.reject_class, REJECTED, labels)
