"""The base of the white-box attacks on all members of an ensemble."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.adapters.gradient_watch import gradient_errors
from art_vit.attacks.base import DEFAULT_EPS, BaseAttack, given_mask, given_or_predicted_labels, refuse_unknown
from art_vit.attacks.declaration import Cost, Declaration
from art_vit.attacks.settings import with_settings
from art_vit.errors import UserError
from art_vit.estimators.ensemble import Ensemble
from art_vit.estimators.gradients import input_gradient
from art_vit.estimators.inputs import checked_images, real_classes
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import AsLogits, check_scores, margins
from art_vit.estimators.surrogates import wrapped
from art_vit.estimators.views import as_tensor_classifier
from art_vit.portable.attack import MemberAttack
from art_vit.portable.member import Member, Objective
from art_vit.progress import progress


class AttackedModel(Member):
    """A `Member` on our pipeline, which also takes probabilities, NumPy preprocessors and composed estimators."""

    def __init__(self, estimator: Any, attention: str | None, nb_draws: int) -> None:
        super().__init__(as_tensor_classifier(estimator), attention, nb_draws)
        self._as_logits = AsLogits()
        self._answers_as_logits = AsLogits()
        self.is_random = not self._estimator.is_deterministic
        self.nb_classes = real_classes(self._estimator)
        self.nb_draws = nb_draws if self.is_random else 1

    def logits(self, x: Tensor) -> Tensor:
        return self._as_logits(check_scores(self._estimator.logits(self._resized(x)))).to(x.device)

    @torch.no_grad()
    def draws(self, x: Tensor, nb_draws: int | None = None) -> Tensor:
        """The logits of each draw: (draws, B, K)."""
        return torch.stack([self.logits(x) for _ in range(nb_draws or self.nb_draws)])

    @property
    def answers_by_logits(self) -> bool:
        """Whether one pass of `logits` tells the answer, with no draw, rounding or postprocessor to change it."""
        estimator = self._estimator
        return not self.is_random and estimator.dtype == torch.float32 and not estimator.postprocessing_defences

    def answers(self, x: Tensor, nb_draws: int) -> Tensor:
        """What `predict` gives in float32, as logits (draws, B, K). A model that is not random is asked once."""
        with full_precision():
            drawn = [self._estimator.scores(self._resized(x)) for _ in range(nb_draws if self.is_random else 1)]
        return torch.stack([self._answers_as_logits(scores) for scores in drawn]).to(x.device)

    def _has_attention(self) -> bool:
        return self._estimator.has_attention

    def _logits_and_rollout(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, rollout = self._estimator.logits_and_rollout(self._resized(x))
        return self._as_logits(check_scores(logits)).to(x.device), rollout

    def _input_gradient(self, objective: Tensor, x: Tensor) -> Tensor:
        return input_gradient(objective, x)


@with_settings
class EnsembleAttack(BaseAttack, MemberAttack):
    """A `MemberAttack` on an `Ensemble`, a list of classifiers, or one classifier. It checks its input first."""

    declaration = Declaration(
        ("gradients",),
        half_precision=True,
        cost=lambda attack: Cost(gradients=attack.max_iter),
        takes_mask=True,
        sees_members=True,
        draws=lambda attack: attack.nb_draws,
    )

    eps: float = field(default=DEFAULT_EPS, kw_only=False)
    max_iter: int = field(default=10, kw_only=False)
    nb_draws: int = 1

    def __post_init__(self, estimator: PyTorchClassifier | Sequence[PyTorchClassifier]) -> None:
        MemberAttack.__init__(self, estimator, **{name: getattr(self, name) for name in MemberAttack.attack_params})

    @torch.inference_mode(False)
    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        refuse_unknown(self, kwargs, mask=self.declaration.takes_mask)
        x = checked_images(self.estimator, x)
        with gradient_errors(self, x):
            return super().generate(x, y, mask=given_mask(kwargs, x))

    def member_estimators(self) -> list[Any]:
        as_tensor_classifier(self.estimator)
        if not isinstance(self.estimator, Ensemble):
            if any(isinstance(part, Ensemble) and len(part.members) > 1 for part in wrapped(self.estimator)):
                raise UserError(
                    f"{type(self).__name__} cannot see the members of a wrapped ensemble. Give it the ensemble itself, "
                    "with `nb_draws` to average gradients, and put BPDA around the members."
                )
            return [self.estimator]
        if self.estimator.preprocessing_operations:
            raise UserError("Preprocessors on the ensemble itself would be bypassed. Give them to its members.")
        return self.estimator.model.estimators

    def _joined(self) -> PyTorchClassifier:
        return self.classifiers[0] if len(self.classifiers) == 1 else Ensemble(self.classifiers)

    def _labels(self, x: np.ndarray, y: Any) -> np.ndarray:
        return given_or_predicted_labels(self, x, y, self.classifiers[0])

    def _member(self, estimator: Any) -> AttackedModel:
        return AttackedModel(estimator, self.attention, self.nb_draws)

    def _progress(self, total: int) -> Any:
        return progress(title=type(self).__name__, total=total, verbose=self.verbose)

    def _margin(self, labels: Tensor) -> Objective:
        return lambda logits: margins(logits, labels, self.targeted)

    def _check_params(self) -> None:
        super()._check_params()
        MemberAttack._check_params(self)
