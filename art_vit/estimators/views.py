"""Any ART classifier, seen as a function on tensors."""

import copy
from functools import partial
from weakref import WeakSet

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_vit.checks import check_count
from art_vit.errors import UserError
from art_vit.estimators.base import TensorClassifier, has_own_predict
from art_vit.estimators.black_box import QueryOnlyClassifier
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.composed import ComposedClassifier
from art_vit.estimators.consistency import watched
from art_vit.estimators.defended_model import DefendedModel
from art_vit.estimators.inputs import in_batches, to_tensor
from art_vit.estimators.interface import Classifier
from art_vit.estimators.meter import counted_call, relayed
from art_vit.estimators.precision import full_precision
from art_vit.estimators.repeatability import nb_probes, watching_draws
from art_vit.estimators.scores import are_labels, check_one_score_per_class, check_scores, same_answers, verdicts
from art_vit.estimators.single_score import SingleScore
from art_vit.estimators.trial import any_images
from art_vit.plurals import counted
from art_vit.randomness import seeded

# Two zeros are a rejection from these, and a single score of 0 from others. One batch alone may not tell which.
_seen_with_two_scores: WeakSet[Classifier] = WeakSet()


def as_tensor_classifier(estimator: Classifier) -> TensorClassifier:
    """One of our estimators, or a view of a stock `PyTorchClassifier` that shares its weights and processors."""
    if has_own_predict(estimator):
        raise TypeError(
            f"This needs gradients through the whole estimator, but {type(estimator).__name__} is not a "
            "PyTorchClassifier, or has a `predict` of its own. Move that logic into the module or a preprocessor."
        )
    if isinstance(estimator, TensorClassifier):
        return estimator
    return _StockView(estimator)


def with_two_logits(estimator: Classifier) -> Classifier:
    """For ART's attacks: the estimator, or where its `predict` gives one score, a view that gives two logits."""
    if has_own_predict(estimator) or estimator.nb_classes != 2 or isinstance(estimator, ComposedClassifier):
        return estimator
    if isinstance(estimator, TensorClassifier) and estimator.model.pairs_single_score:
        return estimator
    view = _StockView(estimator)
    with torch.no_grad(), seeded(0, "try out"):
        if view._outputs(view._prepared(any_images(view, 1))).shape[1] != 1:
            return estimator
    view._model._model = copy.copy(view.model)
    view.model.pairs_single_score = True
    view._loss = nn.CrossEntropyLoss()
    view._reduce_labels = view._int_labels = view._probability_labels = True
    return view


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
        self.model.pairs_single_score = False  # The stock estimator's postprocessors see the single score.
        # The very same objects, so that their random streams and counters run on.
        if defended:
            self._model._model = stock.model.eval()
        self.set_params(
            preprocessing_defences=stock.preprocessing_defences, postprocessing_defences=stock.postprocessing_defences
        )


class Answers:
    """What an estimator tells whoever queries it, postprocessors included."""

    def __init__(self, estimator: Classifier) -> None:
        self._estimator = estimator
        self._view = None if has_own_predict(estimator) else as_tensor_classifier(estimator)
        self.device = torch.device("cpu") if self._view is None else self._view.device
        self.nb_classes: int = estimator.nb_classes
        self.reject_class: int | None = getattr(estimator, "reject_class", None)
        self._single_score = SingleScore(is_probability=True)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(self._view or self._estimator, "dtype", torch.float32)

    @property
    def can_be_watched(self) -> bool:
        """Whether the whole model runs here, in code of which extra calls cost nothing but time."""
        return self._view is not None

    @property
    def is_large_and_defended(self) -> bool:
        view = self._view
        return isinstance(view, VisionClassifier) and bool(view.defences) and view.model.is_large(view.input_shape)

    @property
    def is_deterministic(self) -> bool:
        """False for a black box, unless it says otherwise itself: its calls may be counted or paid for."""
        return bool(getattr(self._view or self._estimator, "is_deterministic", False))

    def __call__(self, x: Tensor) -> Tensor:
        """A score for each class. A rejection is a row of zeros."""
        return self._with_a_score_per_class(self._ask(x))

    def labels(self, x: np.ndarray, batch_size: int) -> np.ndarray:
        """One verdict for each image, taken in float32. A rejection is `REJECTED`."""
        return verdicts(self._exact_scores(x, batch_size), self.reject_class)

    def drawn_labels(self, x: np.ndarray, draws: int, batch_size: int) -> np.ndarray:
        """Verdicts (draws, N). One pass stands for all only where the model is seen to repeat itself, on `x` too."""
        check_count("draws", draws)
        if draws > 1 and len(x) and self.is_deterministic:
            with watching_draws(self._view) as watch:
                scores = self._exact_scores(x, batch_size)
                repeated = not are_labels(scores) and self._repeats(x, scores, batch_size)
            if repeated and not watch.drew:
                return np.tile(verdicts(scores, self.reject_class), (draws, 1))
        return np.stack([self.labels(x, batch_size) for _ in range(draws)])

    def _repeats(self, x: np.ndarray, scores: np.ndarray, batch_size: int) -> bool:
        """Ask again about the images that are nearest to another class, and about some from all over."""
        count = max(nb_probes(x[0].size), len(x) // 16)
        second, first = np.partition(scores, -2, axis=1)[:, -2:].T
        rows = np.union1d(np.argsort(first - second)[:count], np.linspace(0, len(x) - 1, count).astype(int))
        return bool(same_answers(scores[rows], self._exact_scores(x[rows], batch_size)).all())

    def _exact_scores(self, x: np.ndarray, batch_size: int) -> np.ndarray:
        with full_precision():
            parts = [self._ask(batch).cpu() for batch in in_batches(x, batch_size, self.device)]
        return self._with_a_score_per_class(torch.cat(parts) if parts else torch.zeros(0, self.nb_classes)).numpy()

    def _ask(self, x: Tensor) -> Tensor:
        if self._view is not None:
            scores = self._view.scores(x)
        elif isinstance(self._estimator, TensorClassifier) and self._estimator.only_answers:
            # It counts, relays and watches its own calls of the black box inside.
            scores = self._estimator.scores(x)
        else:
            ask = partial(watched, self._estimator, partial(counted_call, self._predict))
            answered = np.array(relayed(ask, x.numpy().copy()))
            scores = to_tensor(answered[:, None] if answered.ndim == 1 else answered, self.device)
        if len(scores) != len(x):
            raise UserError(
                f"The estimator gives {len(scores)} answers for {counted(len(x), 'image')}, which happens with an EoT "
                "preprocessor. Attack with this estimator, but judge on one with `nb_samples=1`."
            )
        return scores

    def _predict(self, x: np.ndarray) -> np.ndarray:
        return self._estimator.predict(x, batch_size=len(x))

    def _with_a_score_per_class(self, scores: Tensor) -> Tensor:
        if self._view is not None:
            return check_one_score_per_class(scores)
        declined = scores.isnan().all(1, keepdim=True)
        scores = check_scores(scores.masked_fill(declined, 0))
        if self._holds_one_score(scores):
            scores = self._single_score.paired(scores[:, :1])
            scores = scores.softmax(1) if self._single_score.is_probability else scores
        return check_one_score_per_class(scores).masked_fill(declined, 0)

    def _holds_one_score(self, scores: Tensor) -> bool:
        """ART's `BlackBoxClassifier` copies a single score into both columns. Ours never do."""
        if self.nb_classes != 2 or isinstance(self._estimator, QueryOnlyClassifier):
            return False
        if not torch.equal(scores[:, 0], scores[:, -1]):
            _seen_with_two_scores.add(self._estimator)
        return self._estimator not in _seen_with_two_scores
