"""The base of the attacks that follow the mean gradient of many altered copies of an image, on surrogate models."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.base import DEFAULT_EPS, attack_seed
from art_vit.attacks.declaration import Cost, Declaration
from art_vit.attacks.gradient.batches import BatchedAttack, Perturb, Tick
from art_vit.attacks.gradient.ensemble_attack import AttackedModel
from art_vit.attacks.losses import log_odds
from art_vit.attacks.settings import Count, CountOrZero, NonNegative, Positive, with_settings
from art_vit.errors import UserError
from art_vit.estimators.ensemble import Ensemble, at_size
from art_vit.estimators.inputs import clip_bounds
from art_vit.randomness import RandomStream
from art_vit.threats.geometry import norm_order, project, steepest, unit

Surrogates: TypeAlias = PyTorchClassifier | Sequence[PyTorchClassifier]


def single_models(estimator: PyTorchClassifier) -> list[PyTorchClassifier]:
    """The members of an ensemble, at any depth. One with preprocessors of its own stays whole, so that they run."""
    if isinstance(estimator, Ensemble) and not estimator.preprocessing_operations:
        return [model for member in estimator.members for model in single_models(member)]
    return [estimator]


class Batch:
    """Some images under attack, and the surrogates' gradients at copies of them."""

    def __init__(
        self,
        attack: "TransferAttack",
        members: list[AttackedModel],
        clean: Tensor,
        labels: Tensor,
        stream: RandomStream,
    ) -> None:
        self.clean = clean
        self.bounds = clip_bounds(attack.estimator, labels.device)
        self.generator = stream.generator(labels.device)
        self._members = members
        self._labels = labels
        self._sign = 1 if attack.targeted else -1
        self._nb_copies = attack.nb_copies
        self._copies_per_pass = attack.batch_size // len(labels)

    @cached_property
    def memories(self) -> Tensor:
        """An image for each copy, in which an attack may keep what it has learned. Zero at first."""
        return self.clean.new_zeros(self._nb_copies, *self.clean.shape)

    def passes(self) -> Iterator[slice]:
        """The copies of each image that go through a model together."""
        for start in range(0, self._nb_copies, self._copies_per_pass):
            yield slice(start, min(start + self._copies_per_pass, self._nb_copies))

    def directions(self, copies: Tensor) -> Tensor:
        """The surrogates' mean gradient at `copies`, (copies, B, …). Each has L1 length 1, so all count alike."""
        points = copies.flatten(0, 1).clamp(*self.bounds)
        labels = self._labels.repeat(len(copies))
        total = torch.zeros_like(points)
        for member in self._members:
            total += unit(member.gradient(points, lambda logits: self._sign * log_odds(logits, labels))[1], 1)
        return total.view(copies.shape) / len(self._members)


@with_settings
class TransferAttack(BatchedAttack):
    """Makes examples on one or several surrogates, for a target that it never asks.

    :param estimator: A surrogate, a list of them, or an `Ensemble`, whose members count as a list. Each resizes the
        images inside its own gradient path, so the images keep the target's size.
    :param nb_copies: The altered copies of each image in each step. Each costs one gradient of each surrogate.
    :param eps_step: By default `2 * eps / max_iter`, and at most `eps`.
    :param decay: The share of the earlier steps' direction that is kept.
    :param batch_size: The most images that go through a surrogate at once, copies included.
    """

    declaration = Declaration(
        ("surrogate",),
        norms=(math.inf, 2.0),
        half_precision=True,
        cost=lambda attack: Cost(gradients=attack.max_iter * attack.nb_copies),
        takes_mask=True,
        draws=lambda attack: attack.nb_copies,
    )
    _takes_any_shape = False

    eps: NonNegative = field(default=DEFAULT_EPS, kw_only=False)
    max_iter: Count = field(default=10, kw_only=False)
    norm: float | str = np.inf
    nb_copies: Count = 20
    eps_step: Positive | None = None
    decay: NonNegative = 1.0
    seed: CountOrZero | None = None

    def __post_init__(self, estimator: Surrogates) -> None:
        if isinstance(estimator, Sequence) and not estimator:
            raise UserError(f"{type(self).__name__} needs at least one surrogate, but the list is empty.")
        super().__post_init__(Ensemble(estimator, "majority") if isinstance(estimator, Sequence) else estimator)

    def _perturb_function(self, tick: Tick) -> Perturb:
        stream = RandomStream(attack_seed(self))
        members = [AttackedModel(model, None, nb_draws=1) for model in single_models(self.estimator)]
        return lambda clean, goals, movable: self._perturb(Batch(self, members, clean, goals, stream), movable, tick)

    @abstractmethod
    def _gradient(self, batch: Batch, x: Tensor, copies: slice) -> Tensor:
        """The summed gradient of these copies of a step's images."""

    def _perturb(self, batch: Batch, movable: Tensor | None, tick: Tick) -> Tensor:
        order = norm_order(self.norm)
        eps = float(self.eps)
        step = min(eps, 2 * eps / self.max_iter) if self.eps_step is None else float(self.eps_step)
        x = clean = batch.clean
        momentum = torch.zeros_like(clean)
        for _ in range(self.max_iter):
            gradient = torch.zeros_like(x)
            for copies in batch.passes():
                gradient += self._gradient(batch, x, copies)
            momentum = float(self.decay) * momentum + unit(gradient if movable is None else gradient * movable, 1)
            x = project(x + step * steepest(momentum, order), clean, eps, order).clamp_(*batch.bounds)
            tick()
        return x

    def _sized_for(self, shape: tuple[int, ...]) -> PyTorchClassifier:
        """The surrogate for images of this shape, if it differs from its own in height and width alone."""
        own = self.estimator.input_shape
        channels = 0 if self.estimator.channels_first else 2
        if len(shape) != 3 or len(own) != 3 or shape[channels] != own[channels] or shape == tuple(own):
            return self.estimator
        return at_size(Ensemble(single_models(self.estimator), "majority"), shape)

    def _check_params(self) -> None:
        super()._check_params()
        if len(self.estimator.input_shape) != 3 and not self._takes_any_shape:
            raise UserError(
                f"{type(self).__name__} needs images with a height, a width and channels, not shape "
                f"{self.estimator.input_shape}. MEF takes any shape."
            )
