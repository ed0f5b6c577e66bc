"""The base of the white-box attacks on all members of an ensemble."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.base import (
    DEFAULT_EPS,
    check_limits,
    checked_mask,
    given_or_predicted_labels,
    pixel_span,
    refuse_other_keywords,
    refuse_unknown,
    scale_defaults,
)
from art_vit.attacks.declaration import Cost, Declaration
from art_vit.attacks.gradient.batches import Tick, in_batches
from art_vit.checks import check_choice, check_count, check_number
from art_vit.errors import UserError
from art_vit.estimators.ensemble import Ensemble, resized
from art_vit.estimators.gradients import input_gradient
from art_vit.estimators.inputs import checked_images, clip_bounds, real_classes
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import AsLogits, check_scores, margins
from art_vit.estimators.surrogates import wrapped
from art_vit.estimators.views import as_tensor_classifier
from art_vit.threats.geometry import project

Objective = Callable[[Tensor], Tensor]


class WhereItApplies(str):
    """A default `attention`, which an ensemble with no ViT does without. It prints as the plain word."""


class AttackedModel:
    """One model under attack, seen from the ensemble's image size.

    :ivar free: For the batch in hand, 1 where a pixel may change and 0 where it must stay; or None for all.
    """

    def __init__(self, estimator: Any, attention: str | None, nb_draws: int) -> None:
        self._estimator: Any = as_tensor_classifier(estimator)
        self._attention = attention if attention and self._estimator.has_attention else None
        self._as_logits = AsLogits()
        self._answers_as_logits = AsLogits()
        self.is_random = not self._estimator.is_deterministic
        self.nb_classes = real_classes(self._estimator)
        self.nb_draws = nb_draws if self.is_random else 1
        self.gradients_taken = 0
        self.free: Tensor | None = None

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

    @torch.enable_grad()
    def gradient(
        self, x: Tensor, objective: Objective, masked: bool = True, nb_draws: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits and the gradient of `objective`, times the attention mask, as means over the draws."""
        x = x.detach().requires_grad_()
        nb_draws = nb_draws or self.nb_draws
        all_logits = []
        total = torch.zeros_like(x)
        for _ in range(nb_draws):
            if self._attention and masked:
                logits, mask = self._estimator.logits_and_rollout(self._resized(x))
                logits = self._as_logits(check_scores(logits)).to(x.device)
                mask = resized(mask.detach().to(x.device), x.shape[1:], self._estimator.channels_first)
                mask = mask * self._brightness(x.detach()) if self._attention == "rollout_times_image" else mask
                total.addcmul_(input_gradient(objective(logits).sum(), x), mask)
            else:
                logits = self.logits(x)
                total += input_gradient(objective(logits).sum(), x)
            all_logits.append(logits.detach())
        self.gradients_taken += nb_draws * len(x)
        return torch.stack(all_logits).mean(0), self.on_free_pixels(total / nb_draws)

    def on_free_pixels(self, gradient: Tensor) -> Tensor:
        return gradient if self.free is None else gradient * self.free

    def _brightness(self, x: Tensor) -> Tensor:
        """The images in 0…1, as equation 6 has them. A negative pixel would turn its gradient round."""
        low = clip_bounds(self._estimator, x.device)[0].nan_to_num(neginf=0)
        return (x - low) / pixel_span(self._estimator)

    def _resized(self, x: Tensor) -> Tensor:
        return resized(x, self._estimator.input_shape, self._estimator.channels_first)


class EnsembleAttack(EvasionAttack):
    """An L∞ attack on an `Ensemble`, or on one classifier. Losses are per image, so the batch changes no result.

    :param nb_draws: Average this many gradients of each random member.
    :ivar gradients: The gradients that the last `generate` took of each member, for each image.
    """

    declaration = Declaration(
        ("gradients",),
        half_precision=True,
        cost=lambda attack: Cost(gradients=attack.max_iter),
        takes_mask=True,
        sees_members=True,
        draws=lambda attack: attack.nb_draws,
    )
    attack_params = ["eps", "max_iter", "targeted", "nb_draws", "batch_size", "verbose"]
    _estimator_requirements = (PyTorchClassifier,)
    norm: float | str = np.inf
    attention: str | None = None

    def __init__(
        self,
        estimator: PyTorchClassifier,
        eps: float = DEFAULT_EPS,
        max_iter: int = 10,
        *,
        targeted: bool = False,
        nb_draws: int = 1,
        batch_size: int = 32,
        verbose: bool = True,
        **kwargs: Any,
    ) -> None:
        refuse_other_keywords(self, kwargs)
        super().__init__(estimator=estimator)
        self.eps = eps
        self.max_iter = max_iter
        self.targeted = targeted
        self.nb_draws = nb_draws
        self.batch_size = batch_size
        self.verbose = verbose
        self.gradients: list[float] = []
        self._check_params()

    @torch.inference_mode(False)
    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        refuse_unknown(self, kwargs, ("mask",) if self.declaration.takes_mask else ())
        x = checked_images(self.estimator, x)
        mask = None if kwargs.get("mask") is None else checked_mask(kwargs["mask"], x)
        labels = given_or_predicted_labels(self, x, y)
        members = [AttackedModel(estimator, self.attention, self.nb_draws) for estimator in self.member_estimators()]
        device = self.estimator.device
        self.bounds = clip_bounds(self.estimator, device)

        def perturb(clean: Tensor, goals: Tensor, movable: Tensor | None, tick: Tick) -> Tensor:
            for member in members:
                member.free = movable
            return self._perturb(members, clean, goals, tick)

        x_adv = in_batches(
            self, perturb, x, labels, mask, device=device, size=self._group_size(), nb_ticks=self._ticks()
        )
        self.gradients = [member.gradients_taken / max(1, len(x)) for member in members]
        return x_adv

    @abstractmethod
    def _perturb(self, members: list[AttackedModel], clean: Tensor, labels: Tensor, tick: Callable[[], Any]) -> Tensor:
        """Return the examples of one batch. Call `tick` after each step."""

    def _group_size(self) -> int:
        """The images that `_perturb` gets at once."""
        return self.batch_size

    def _ticks(self) -> int:
        """How often `_perturb` calls `tick`."""
        return self.max_iter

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

    def _projected(self, points: Tensor, clean: Tensor) -> Tensor:
        return project(points, clean, float(self.eps)).clamp_(*self.bounds)

    def _cross_entropy(self, labels: Tensor) -> Objective:
        return lambda logits: F.cross_entropy(logits, labels, reduction="none") * (-1 if self.targeted else 1)

    def _margin(self, labels: Tensor) -> Objective:
        return lambda logits: margins(logits, labels, self.targeted)

    def _check_params(self) -> None:
        scale_defaults(self)
        check_limits({name: getattr(self, name) for name in self.attack_params})
        check_number("eps", self.eps)
        for name in ("max_iter", "nb_draws", "batch_size"):
            check_count(name, getattr(self, name))
        for name in ("targeted", "verbose"):
            check_choice(name, getattr(self, name), (False, True))
        check_choice("attention", self.attention, ("rollout", "rollout_times_image", None))
        members = self.member_estimators()
        asked_for_attention = self.attention and not isinstance(self.attention, WhereItApplies)
        if asked_for_attention and not any(as_tensor_classifier(member).has_attention for member in members):
            raise UserError(f"`attention` is {self.attention!r}, but no member has attention to use. Leave it out.")
