"""What counts as fooled."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from art.estimators.estimator import BaseEstimator
from numpy.typing import ArrayLike

from art_vit.estimators.inputs import REJECTED, class_indices, one_hot, real_classes


@dataclass(frozen=True)
class Goal:
    """Any answer but the true label, or with `targets`, the target. Answers come as (..., draws, images)."""

    labels: np.ndarray
    targets: np.ndarray | None = None

    @classmethod
    def of(cls, estimator: BaseEstimator, nb_images: int, y: ArrayLike, targets: ArrayLike | None = None) -> Self:
        nb_classes = real_classes(estimator)
        aims = None if targets is None else class_indices(targets, nb_classes, nb_images)
        return cls(class_indices(y, nb_classes, nb_images), aims)

    @property
    def classes(self) -> np.ndarray:
        """What an ART attack takes as `y`."""
        return self.labels if self.targets is None else self.targets

    def only(self, rows: np.ndarray) -> Self:
        return type(self)(self.labels[rows], None if self.targets is None else self.targets[rows])

    def one_hot(self, nb_classes: int) -> np.ndarray:
        return one_hot(self.classes, nb_classes)

    def correct(self, answers: np.ndarray) -> np.ndarray:
        return answers == self.labels

    def reached(self, answers: np.ndarray) -> np.ndarray:
        """Whether the attacker got the answer that it wants, which is never a rejection."""
        return (answers == self.targets) if self.targets is not None else ~self.correct(answers) & (answers != REJECTED)

    def held(self, answers: np.ndarray, ever_correct: np.ndarray, changed: np.ndarray) -> np.ndarray:
        """Whether the model withstands the example.

        A rejection is a wrong answer to a clean image, and a success against a changed one. Where the clean image is
        never right the attacker can send it as it is, so a change that happens to mend the answer does not count.
        """
        return np.where(changed, (self.correct(answers) | (answers == REJECTED)) & ever_correct, self.correct(answers))

    def missed(self, answers: np.ndarray, held: np.ndarray) -> np.ndarray:
        """Whether the attacker fails. One with a target also fails where the model gives another wrong class."""
        return held if self.targets is None else ~self.reached(answers)
