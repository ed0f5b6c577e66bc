"""Any ART classifier, seen as a function on tensors."""

from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.checks import check_count
from art_vit.estimators.base import TensorClassifier, has_own_predict
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.defended_model import DefendedModel
from art_vit.estimators.inputs import REJECTED, to_tensor
from art_vit.estimators.precision import full_precision
from art_vit.estimators.repeatability import nb_probes, watching_draws
from art_vit.estimators.scores import check_one_score_per_class, check_scores


def as_tensor_classifier(estimator: Any) -> TensorClassifier:
    """One of our estimators, or a view of a stock `PyTorchClassifier` that shares its weights and processors."""
    if has_own_predict(estimator):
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
        self._view = None if has_own_predict(estimator) else as_tensor_classifier(estimator)
        self.device = torch.device("cpu") if self._view is None else self._view.device
        self.nb_classes: int = estimator.nb_classes
        self.reject_class: int | None = getattr(estimator, "reject_class", None)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(self._view or self._estimator, "dtype", torch.float32)

    @property
    def can_be_watched(self) -> bool:
        """Whether the whole model runs here, in code of which extra calls cost nothing but time."""
        return self._view is not None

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
        return self._verdicts(self._exact_scores(x, batch_size))

    def drawn_labels(self, x: np.ndarray, draws: int, batch_size: int) -> np.ndarray:
        """Verdicts (draws, N). One pass stands for all only where the model is seen to repeat itself, on `x` too."""
        check_count("draws", draws)
        if draws > 1 and len(x) and self.is_deterministic:
            with watching_draws() as watch:
                scores = self._exact_scores(x, batch_size)
                repeated = self._repeats(x, scores, batch_size)
            if repeated and not watch.drew:
                return np.tile(self._verdicts(scores), (draws, 1))
        return np.stack([self.labels(x, batch_size) for _ in range(draws)])

    def _repeats(self, x: np.ndarray, scores: np.ndarray, batch_size: int) -> bool:
        """Ask again about the images that are nearest to another class, and about some from all over."""
        count = max(nb_probes(x[0].size), len(x) // 16)
        second, first = np.partition(scores, -2, axis=1)[:, -2:].T
        rows = np.union1d(np.argsort(first - second)[:count], np.linspace(0, len(x) - 1, count).astype(int))
        before, again = scores[rows], self._exact_scores(x[rows], batch_size)
        # Another batch is rounded in another way.
        rounding = 1e-4 * np.abs(before[np.isfinite(before)]).max(initial=0)
        return np.array_equal(again.argmax(1), before.argmax(1)) and np.allclose(again, before, 0, rounding)

    def _exact_scores(self, x: np.ndarray, batch_size: int) -> np.ndarray:
        with full_precision():
            batches = (to_tensor(x[start : start + batch_size], self.device) for start in range(0, len(x), batch_size))
            parts = [self(batch).numpy(force=True) for batch in batches]
        return np.concatenate(parts) if parts else np.zeros((0, self.nb_classes), np.float32)

    def _verdicts(self, scores: np.ndarray) -> np.ndarray:
        labels = scores.argmax(1)
        return np.where(labels == self.reject_class, REJECTED, labels)
