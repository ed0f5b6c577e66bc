"""The adaptive black-box attack (Mahmood et al. 2021, section 6.1; after Papernot et al. 2017).

https://arxiv.org/abs/2104.02610
"""

import copy
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import field
from functools import partial
from typing import IO, Annotated, Any

import numpy as np
import torch
from art.attacks import EvasionAttack
from art.estimators.classification import ClassifierMixin
from art.estimators.estimator import BaseEstimator

from art_vit.attacks.adapters.presets import white_box
from art_vit.attacks.base import (
    DEFAULT_EPS,
    BaseAttack,
    OfRange,
    WrongArgument,
    attack_seed,
    given_labels,
    refuse_unknown,
)
from art_vit.attacks.declaration import Declaration, register_attack
from art_vit.attacks.settings import Count, CountOrZero, Positive, PositiveShare, one_of, with_settings
from art_vit.attacks.transfer.bsr import BSR
from art_vit.attacks.transfer.mef import MEF
from art_vit.errors import UserError
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.ensemble import at_size
from art_vit.estimators.inputs import REJECTED, checked_images, real_classes, to_tensor
from art_vit.estimators.training import Images, Trainer
from art_vit.estimators.views import Answers
from art_vit.plurals import counted
from art_vit.portable.images import resized
from art_vit.progress import progress
from art_vit.randomness import seeded

_FINAL_ATTACKS: dict[str, Callable[..., EvasionAttack]] = {"MIM": partial(white_box, "MIM"), "BSR": BSR, "MEF": MEF}


class _DiskSet:
    """Labelled images in a temporary file, so that doubling them costs no memory."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...]) -> None:
        self._file = file
        self._shape = shape
        self.labels = np.zeros(0, np.int64)

    def add(self, x: np.ndarray, labels: np.ndarray) -> None:
        answered = labels != REJECTED
        self._file.seek(0, 2)
        self._file.write(x[answered].astype(np.float32).tobytes())
        self.labels = np.concatenate([self.labels, labels[answered]])

    def batches(self, order: np.ndarray, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for indices in np.array_split(order, math.ceil(len(order) / batch_size)):
            x = np.empty((len(indices), *self._shape), np.float32)
            for image, index in zip(x, indices, strict=True):
                self._file.seek(int(index) * image.nbytes)
                image.flat = np.frombuffer(self._file.read(image.nbytes), np.float32)
            yield x, self.labels[indices]


@register_attack("Substitute", "Adaptive")
@with_settings
class SubstituteAttack(BaseAttack):
    """Trains a copy of `substitute` on the target's hard labels, and transfers examples from it.

    The first `generate` trains, and later ones use the same copy, `trained`.

    :param substitute: A classifier, usually pretrained, with as many classes as the target. Its size may differ.
    :param x_train: The training images that the attacker could have, without labels.
    :param share: The share of them that it does have.
    :param nb_rounds: How often the data is doubled, by FGSM at `augmentation_eps` on the substitute.
    :param nb_epochs: The epochs of SGD at first, and after each round.
    :param final_attack: What makes the examples on the trained copy, in `max_iter` steps: `"MIM"` as in the paper, or
        `"BSR"` or `"MEF"`, which take 20 gradients a step.
    :ivar total_queries: All images shown to the target so far.
    """

    declaration = Declaration(("labels",), half_precision=True)
    _estimator_requirements = (BaseEstimator, ClassifierMixin)

    substitute: VisionClassifier = field(kw_only=False)
    x_train: Images = field(kw_only=False)
    share: PositiveShare = 1.0
    eps: Positive = DEFAULT_EPS
    max_iter: Count = 10
    nb_rounds: CountOrZero = 4
    nb_epochs: Count = 10
    augmentation_eps: Positive = OfRange(0.1)
    learning_rate: Positive = 0.015
    final_attack: Annotated[str, one_of(*_FINAL_ATTACKS)] = "MIM"
    seed: CountOrZero | None = None
    trained: VisionClassifier | None = field(default=None, init=False)
    total_queries: int = field(default=0, init=False)

    def set_params(self, **kwargs: Any) -> None:
        super().set_params(**kwargs)
        if not set(kwargs) <= {"eps", "max_iter", "final_attack", "targeted", "verbose"}:
            self.trained = None
            self.total_queries = 0

    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        refuse_unknown(self, kwargs)
        x = checked_images(self.estimator, x)
        labels = given_labels(self, y, len(x))
        if not len(x):
            return x.copy()
        substitute = at_size(self.train(), x.shape[1:])
        if labels is None:
            labels = self._ask(x)
            labels = np.where(labels == REJECTED, Answers(substitute).labels(x, self.batch_size), labels)
        settings: dict[str, Any] = {"max_iter": self.max_iter, "targeted": self.targeted, "batch_size": self.batch_size}
        attack = _FINAL_ATTACKS[self.final_attack](substitute, self.eps, verbose=self.verbose, **settings)
        with seeded(attack_seed(self), "final attack", private=False):
            return attack.generate(x, labels)

    def train(self) -> VisionClassifier:
        """Train now, unless that is done, and return the trained copy."""
        if self.trained is not None:
            return self.trained
        substitute = copy.deepcopy(self.substitute)
        shape = tuple(self.estimator.input_shape)
        trainer = Trainer(substitute, torch.optim.SGD(substitute.model.parameters(), self.learning_rate, momentum=0.9))
        fgsm = white_box("FGSM", at_size(substitute, shape), self.augmentation_eps, batch_size=self.batch_size)
        with tempfile.TemporaryFile() as file, seeded(attack_seed(self), private=False):
            data = _DiskSet(file, shape)
            owned = np.sort(np.random.permutation(len(self.x_train))[: math.ceil(self.share * len(self.x_train))])
            for indices in np.array_split(owned, math.ceil(len(owned) / self.batch_size)):
                x = checked_images(self.estimator, self.x_train[indices])
                data.add(x, self._ask(x))
            if not len(data.labels):
                raise UserError("The target rejected all of the attacker's training images.")
            for round_ in range(self.nb_rounds + 1):
                if round_:
                    for x, labels in data.batches(np.arange(len(data.labels)), self.batch_size):
                        x = fgsm.generate(x, labels)
                        data.add(x, self._ask(x))
                title = f"Substitute on {counted(len(data.labels), 'image')}"
                for _ in progress(range(self.nb_epochs), title, verbose=self.verbose):
                    for x, labels in data.batches(np.random.permutation(len(data.labels)), self.batch_size):
                        images = to_tensor(x, substitute.device)
                        images = resized(images, substitute.input_shape, substitute.channels_first)
                        trainer.step(images, torch.from_numpy(labels))
        self.trained = substitute
        return substitute

    def _ask(self, x: np.ndarray) -> np.ndarray:
        self.total_queries += len(x)
        return Answers(self.estimator).labels(x, self.batch_size)

    def _check_params(self) -> None:
        super()._check_params()
        if not isinstance(self.substitute, VisionClassifier):
            raise WrongArgument(f"`substitute` must be a VisionClassifier, not {type(self.substitute).__name__}.")
        if self.substitute.nb_classes != real_classes(self.estimator):
            raise UserError(
                f"The substitute has {self.substitute.nb_classes} classes, and the target "
                f"{real_classes(self.estimator)}. Give it a new head with `Pretrained.replace_head`."
            )
        if not np.array_equal(self.substitute.clip_values, self.estimator.clip_values):
            raise UserError("The substitute and the target must have the same `clip_values`.")
        if not len(self.x_train):
            raise UserError("`x_train` holds no images.")
