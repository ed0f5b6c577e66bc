"""What adversarial fine-tuning adds to the plain loop, and its result."""

import copy
import math
import warnings
from collections.abc import Iterable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.training import Trainer
from art_vit.estimators.views import Answers
from art_vit.evaluation import Evaluation, EvaluationWarning
from art_vit.plurals import counted
from art_vit.randomness import seeded
from art_vit.training.checkpoints import copied_weights, with_weights
from art_vit.training.losses import Losses
from art_vit.training.parts import embedding, heads
from art_vit.training.recipe import Recipe
from art_vit.training.watch import QUICK, Examination, Watch, standard_errors_below

_WARM_UP = 0.1
_MOST_IMAGES_BETWEEN_CHECKS = 10_000


class Hardening(list[float]):
    """Each epoch's mean loss, as in plain fine-tuning, with what the held-out images showed.

    :ivar before: The evaluation of the starting weights on the held-out images. `after` is that of the kept ones.
    :ivar held_out: The positions of those images in `x`.
    :ivar checks: The step and both accuracies of each check during training, under a quicker attack.
    :ivar kept_step: The step whose weights the model has now; 0 for the starting weights.
    :ivar collapsed: Whether training stopped early because robust accuracy collapsed.
    """

    def __init__(
        self, losses: Iterable[float], before: Evaluation, after: Evaluation, held_out: np.ndarray, watch: Watch
    ) -> None:
        super().__init__(losses)
        self.before = before
        self.after = after
        self.held_out = held_out
        self.checks = watch.checks
        self.kept_step = watch.kept_step
        self.collapsed = watch.collapsed


def before_and_after(before: Evaluation, after: Evaluation) -> str:
    lines = [f"{'':8}{'Clean accuracy':22}Robust accuracy"]
    for name, result in ("Before", before), ("After", after):
        lines.append(f"{name:8}{result.shares['clean_accuracy']!s:22}{result.shares['robust_accuracy']}")
    lines += [f"The robust accuracy before training is void. {reason}" for reason in before.void]
    return "\n".join([*lines, *(f"Warning: {text}" for text in after.warnings)])


class Hardener:
    """One run of `total` adversarial steps. Without `labels`, the starting model labels the held-out `images`."""

    def __init__(
        self,
        trainer: Trainer,
        recipe: Recipe,
        images: np.ndarray,
        labels: np.ndarray | None,
        *,
        total: int,
        batch_size: int,
        seed: int,
    ) -> None:
        self._classifier = trainer.classifier
        self._trainer = trainer
        self._recipe = recipe
        self._images = images
        self._labels = labels
        self._total = total
        self._batch_size = batch_size
        self._seed = seed
        self.watch = Watch(copied_weights(trainer.classifier))
        self._heads = heads(trainer.classifier) if recipe.method == "fare" else []

    def step(self, x: Tensor, labels: Tensor, step: int) -> float:
        """FARE does not read the `labels`."""
        ramp = min(1, (step + 1) / (_WARM_UP * self._total))
        losses = Losses(self._trainer, self._recipe)
        if self._recipe.method == "fare":
            with torch.no_grad():
                original = embedding(self._original_heads, self._original.logits, x)
            loss = losses.fare(x, original, partial(embedding, self._heads), ramp)
        elif self._recipe.method == "trades":
            loss = losses.trades(x, labels, ramp)
        else:
            loss = losses.fast(x, labels, ramp, step)
        return self._trainer.descend(loss)

    def steps_to_check(self, nb_epochs: int) -> set[int]:
        """The end of the radius's warm-up, then at least one in each epoch and three in all."""
        by_images = math.ceil(self._total * self._batch_size / nb_epochs / _MOST_IMAGES_BETWEEN_CHECKS) * nb_epochs
        count = max(2, by_images)
        first = math.ceil(_WARM_UP * self._total)
        steps = {math.ceil(self._total * index / count) for index in range(1, count + 1)}
        return {max(first, step) for step in (first, *steps)}

    def check(self, step: int) -> None:
        self.watch.note(self._classifier, step, self._examination.of(self._classifier, QUICK))

    def finish(self, losses: list[float], held_out: np.ndarray, verbose: bool) -> Hardening:
        """Leave the best weights in the model, and measure them beside the starting ones."""
        classifier = self._classifier
        watch = self.watch
        classifier.model.load_state_dict(watch.kept)
        after = self._examination.of(classifier)
        with with_weights(classifier, watch.start):
            before = self._examination.of(classifier)
        if watch.collapsed:
            _warn(
                f"Robust accuracy collapsed to {watch.checks[-1].robust_accuracy:.1%} at step {watch.checks[-1].step} "
                f"of {self._total}, so training stopped. Take more `attack_steps`, or a lower `learning_rate`."
            )
        less_robust = not before.void and standard_errors_below(after.held, before.held) > 1
        if less_robust and after.clean_accuracy <= before.clean_accuracy:
            _warn(
                f"Training lowered robust accuracy from {before.robust_accuracy:.1%} to {after.robust_accuracy:.1%} "
                "and did not raise clean accuracy, so the starting weights are kept. Lower the `learning_rate`."
            )
            classifier.model.load_state_dict(watch.start)
            watch.kept_step = 0
            after = before
        if after.void and not verbose:
            _warn(f"The robust accuracy on the held-out images is void. {' '.join(after.void)}")
        if verbose:
            labelled = ", labelled by the starting model" if self._labels is None else ""
            print(f"Kept the weights of step {watch.kept_step} of {self._total}.")
            print(
                f"On {counted(len(held_out), 'held-out image')}{labelled}, under "
                f"{self._examination.described(classifier)}:"
            )
            print(before_and_after(before, after))
            if not (before.void or after.void) and standard_errors_below(before.held, after.held) <= 1:
                print(
                    "Robust accuracy did not clearly rise. Try more images, epochs or attack steps, or a smaller eps."
                )
            print(
                "These images were used to choose the weights, and the attack is short, so the figures may be too "
                "high. Run `art-vit assess` on other images before you quote one."
            )
        return Hardening(losses, before, after, held_out, watch)

    # Made at first use, since a checkpoint may replace the starting weights until then.
    @cached_property
    def _original(self) -> VisionClassifier:
        """The starting model, without the random defences."""
        model = copy.deepcopy(self._classifier.model.plain)
        model.load_state_dict(self.watch.start)
        return self._classifier.with_defences(None, model=model, optimizer=None, compile=False, cuda_graphs=False)

    @cached_property
    def _original_heads(self) -> list[torch.nn.Module]:
        return heads(self._original)

    @cached_property
    def _examination(self) -> Examination:
        labels = self._labels
        if labels is None:
            with seeded(self._seed, "held-out labels"):
                labels = Answers(self._original).labels(self._images, self._batch_size)
        return Examination(self._images, labels, self._recipe.eps, self._recipe.norm, self._batch_size, self._seed)


def _warn(text: str) -> None:
    warnings.warn(text, EvaluationWarning, stacklevel=5)
