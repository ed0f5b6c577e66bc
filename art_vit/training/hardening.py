"""What adversarial fine-tuning adds to the plain loop: the attack, its checks, and going back after a collapse."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_vit.attacks import Race
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.inputs import to_tensor
from art_vit.estimators.training import Trainer
from art_vit.estimators.views import Answers
from art_vit.evaluation import judge
from art_vit.randomness import seeded
from art_vit.threats import Ball
from art_vit.training.batches import MOST_REPEATS
from art_vit.training.images import TrainingImages
from art_vit.training.losses import Losses
from art_vit.training.parts import copied_weights, reading_features, with_weights
from art_vit.training.recipe import Recipe
from art_vit.training.results import quietly
from art_vit.training.stem import StemFilter
from art_vit.training.watch import Check, Watch, has_collapsed, has_forgotten

_NB_CHECKS = 4
_LEAST_STEPS_BETWEEN_CHECKS = 50
_MOST_IMAGES_BETWEEN_CHECKS = 10_000
_NB_CHECKED_IMAGES = 48
_CHECK_STEPS = 10
_CHECK_DRAWS = 2
_MORE_STEPS_AFTER_A_COLLAPSE = 2
_NB_IMAGES_FOR_THE_FILTER = 128


class Hardener:
    """One run of `total` adversarial steps. Its checks use training images, so the held-out ones decide nothing."""

    def __init__(
        self, trainer: Trainer, recipe: Recipe, ball: Ball, images: TrainingImages, watch: Watch, total: int, seed: int
    ) -> None:
        self.watch = watch
        self._classifier = trainer.classifier
        self._trainer = trainer
        self._recipe = recipe
        self._ball = ball
        self._images = images
        self._total = total
        self._seed = seed

    @contextmanager
    def ready(self) -> Iterator[None]:
        """`step` works inside the block. For FARE, that has hooks on the heads of both models."""
        with ExitStack() as stack:
            if self._recipe.method == "fare":
                # The copy is made first, so that it does not get the other's hooks.
                self._original_features = stack.enter_context(reading_features(self._original))
                self._features = stack.enter_context(reading_features(self._classifier))
            yield

    def step(self, x: Tensor, labels: Tensor, step: int) -> float:
        """Take one step, and return its loss. FARE does not read the `labels`."""
        recipe = self._recipe
        losses = self._losses(step + 1)
        if recipe.stem_filter and step == 0:
            self._stem_filter.apply()
        if recipe.method == "fare":
            with torch.no_grad():
                original = self._original_features(self._original.logits, x)
            loss = losses.fare(x, original, self._features)
        elif recipe.method == "trades":
            loss = losses.trades(x, labels, recipe.trades_weight)
        else:
            offsets = self._offsets + recipe.fairness * self.watch.favour().to(x.device)
            loss, answers = losses.fast(x, labels, recipe.giving_up_at(step + 1, self._total), offsets)
            self.watch.count(answers, labels, self._classifier.nb_classes)
        with self._stem_filter.on_changes() if recipe.stem_filter else nullcontext():
            return self._trainer.descend(loss)

    @cached_property
    def steps_to_check(self) -> set[int]:
        """Evenly spread, with the last step among them."""
        count = min(_NB_CHECKS, math.ceil(self._total / _LEAST_STEPS_BETWEEN_CHECKS))
        count = max(count, math.ceil(self._total * self._recipe.batch_size / _MOST_IMAGES_BETWEEN_CHECKS))
        return {math.ceil(self._total * index / count) for index in range(1, count + 1)}

    def check(self, nb_steps: int) -> bool:
        """Attack the model, and keep its weights. After a collapse, put the last ones back and return False."""
        watch = self.watch
        x, labels, right_at_first = self._checked
        losses = self._losses(nb_steps)
        ball = losses.ball
        batch_size = self._recipe.batch_size
        draws = 1 if self._classifier.is_deterministic else _CHECK_DRAWS
        effort: dict[str, Any] = {"max_iter": _CHECK_STEPS, "nb_rivals": 1, "nb_draws": draws, "batch_size": batch_size}
        with seeded(self._seed, "check", nb_steps), quietly():
            attack = Race(self._classifier, ball.eps, norm=ball.norm, verbose=False, **effort)
            judged = partial(judge, self._classifier, x, y=labels, change=ball, draws=draws, batch_size=batch_size)
            result = judged(attack.generate(x, labels), seed=self._seed)
            device = self._classifier.device
            batches = (each.to(device).split(batch_size) for each in (torch.tensor(x), torch.tensor(labels)))
            short = torch.cat([losses.misclassified(*batch)[0] for batch in zip(*batches, strict=True)])
            in_training = judged(short.numpy(force=True), seed=self._seed).robust_accuracy
        expected = watch.expected(result.robust_accuracy, in_training)
        watch.checks.append(Check(nb_steps, result.clean_accuracy, result.robust_accuracy))
        if has_collapsed(result, expected) or has_forgotten(result, right_at_first):
            watch.nb_collapses += 1
            self._classifier.model.load_state_dict(watch.kept)
            return False
        if ball == self._ball:
            watch.peak = max(watch.peak, result.robust_accuracy)
        watch.kept = copied_weights(self._classifier)
        watch.kept_step = nb_steps
        return True

    @property
    def attack_steps(self) -> int:
        return self._recipe.attack_steps + _MORE_STEPS_AFTER_A_COLLAPSE * self.watch.nb_collapses

    def labelled(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These images with their labels, or where there are none, with the answers of the starting model."""
        x = self._images.read(positions)
        if self._images.has_labels:
            return x, self._images.classes[positions]
        with seeded(self._seed, "held-out labels"):
            return x, Answers(self._original).labels(x, self._recipe.batch_size)

    def _losses(self, nb_steps: int) -> Losses:
        ball = Ball(self._recipe.warmed_up(nb_steps, self._total) * self._ball.eps, self._ball.norm)
        return Losses(self._trainer, ball, self.attack_steps)

    @cached_property
    def _stem_filter(self) -> StemFilter:
        x = self._images.read(self._images.sample(_NB_IMAGES_FOR_THE_FILTER))
        return StemFilter(self._classifier, x, self._ball, self._recipe.stem_filter)

    @cached_property
    def _offsets(self) -> Tensor:
        """A handicap for each rare class in training, since its few images are soon learnt by heart."""
        sizes = np.bincount(self._images.classes[self._images.training], minlength=self._classifier.nb_classes)
        shares = np.where(sizes > 0, np.maximum(sizes / sizes.max(), 1 / MOST_REPEATS), 1)
        return to_tensor(self._recipe.rarity_margin * np.log(shares), self._classifier.device)

    @cached_property
    def _checked(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The images of every check, their labels, and which of them the starting weights get right."""
        x, labels = self.labelled(self._images.sample(_NB_CHECKED_IMAGES))
        with with_weights(self._classifier, self.watch.start), seeded(self._seed, "check", 0):
            return x, labels, Answers(self._classifier).labels(x, self._recipe.batch_size) == labels

    @cached_property
    def _original(self) -> VisionClassifier:
        """The starting model, without the random defences."""
        model = copy.deepcopy(self._classifier.model.plain)
        model.load_state_dict(self.watch.start)
        return self._classifier.with_defences(None, model=model, optimizer=None, compile=False, cuda_graphs=False)
