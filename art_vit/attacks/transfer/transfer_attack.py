"""The base of the attacks that follow the mean gradient of many altered copies of an image, on surrogate models."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.base import (
    attack_seed,
    check_limits,
    check_norm,
    checked_mask,
    given_labels,
    known_labels,
    refuse_unknown,
    scale_defaults,
)
from art_vit.attacks.declaration import Cost, Declaration
from art_vit.attacks.gradient.batches import Tick, in_batches
from art_vit.attacks.gradient.ensemble_attack import AttackedModel
from art_vit.attacks.losses import log_odds
from art_vit.checks import check_choice, check_count, check_number, check_seed
from art_vit.errors import UserError
from art_vit.estimators.ensemble import Ensemble, at_size
from art_vit.estimators.gradients import differentiating
from art_vit.estimators.inputs import checked_images, clip_bounds
from art_vit.estimators.views import Answers, as_tensor_classifier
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
        self, attack: "TransferAttack", members: list[AttackedModel], labels: Tensor, stream: RandomStream
    ) -> None:
        self.bounds = clip_bounds(attack.estimator, labels.device)
        self.generator = stream.generator(labels.device)
        self._members = members
        self._labels = labels
        self._sign = 1 if attack.targeted else -1
        self._nb_copies = attack.nb_copies
        self._copies_per_pass = attack.batch_size // len(labels)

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


class TransferAttack(EvasionAttack):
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
    attack_params = [
        *("eps", "max_iter", "norm", "nb_copies", "eps_step", "decay"),
        *("targeted", "batch_size", "seed", "verbose"),
    ]
    _estimator_requirements = (PyTorchClassifier,)

    def __init__(
        self,
        estimator: Surrogates,
        eps: float,
        max_iter: int,
        *,
        decay: float,
        norm: float | str = np.inf,
        nb_copies: int = 20,
        eps_step: float | None = None,
        targeted: bool = False,
        batch_size: int = 32,
        seed: int | None = None,
        verbose: bool = True,
    ) -> None:
        if isinstance(estimator, Sequence) and not estimator:
            raise UserError(f"{type(self).__name__} needs at least one surrogate, but the list is empty.")
        super().__init__(estimator=Ensemble(estimator, "majority") if isinstance(estimator, Sequence) else estimator)
        self.eps = eps
        self.max_iter = max_iter
        self.decay = decay
        self.norm = norm
        self.nb_copies = nb_copies
        self.eps_step = eps_step
        self.targeted = targeted
        self.batch_size = batch_size
        self.seed = seed
        self.verbose = verbose
        self._check_params()

    @differentiating()
    def generate(
        self, x: np.ndarray, y: np.ndarray | None = None, *, mask: np.ndarray | None = None, **kwargs: Any
    ) -> np.ndarray:
        """Without `y`, the labels are the surrogates' answers. Pixels stay as they are where `mask` is 0."""
        refuse_unknown(self, kwargs)
        surrogate = self._sized_for(np.shape(x)[1:])
        x = checked_images(surrogate, x)
        free = None if mask is None else checked_mask(mask, x)
        labels = given_labels(self, y, len(x))
        if labels is None:
            labels = known_labels(Answers(surrogate).labels(x, self.batch_size))
        device = surrogate.device
        stream = RandomStream(attack_seed(self))
        members = [AttackedModel(model, None, nb_draws=1) for model in single_models(self.estimator)]

        def perturb(clean: Tensor, goals: Tensor, movable: Tensor | None, tick: Tick) -> Tensor:
            return self._perturb(Batch(self, members, goals, stream), clean, movable, tick)

        return in_batches(self, perturb, x, labels, free, device=device, size=self.batch_size, nb_ticks=self.max_iter)

    @abstractmethod
    def _gradient_function(self, batch: Batch, clean: Tensor) -> Callable[[Tensor], Tensor]:
        """From each step's images to the summed gradient of their copies."""

    def _perturb(self, batch: Batch, clean: Tensor, movable: Tensor | None, tick: Callable[[], object]) -> Tensor:
        order = norm_order(self.norm)
        eps = float(self.eps)
        step = min(eps, 2 * eps / self.max_iter) if self.eps_step is None else float(self.eps_step)
        gradient_at = self._gradient_function(batch, clean)
        x = clean
        momentum = torch.zeros_like(clean)
        for _ in range(self.max_iter):
            gradient = gradient_at(x) if movable is None else gradient_at(x) * movable
            momentum = float(self.decay) * momentum + unit(gradient, 1)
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
        scale_defaults(self)
        for name in ("eps", "decay"):
            check_number(name, getattr(self, name))
        if self.eps_step is not None:
            check_number("eps_step", self.eps_step, above=True)
        check_norm(type(self).__name__, self.norm, self.declaration.norms)
        check_limits({name: getattr(self, name) for name in self.attack_params})
        for name in ("max_iter", "nb_copies", "batch_size"):
            check_count(name, getattr(self, name))
        for name in ("targeted", "verbose"):
            check_choice(name, getattr(self, name), (False, True))
        check_seed(self.seed)
        as_tensor_classifier(self.estimator)
