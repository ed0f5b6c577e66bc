"""The three adversarial losses. Each makes the examples of one batch, and scores the model on them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.estimators.gradients import input_gradient
from art_vit.estimators.inputs import clip_bounds
from art_vit.estimators.scores import AsLogits
from art_vit.estimators.training import Trainer
from art_vit.threats.geometry import project, steepest, unit
from art_vit.training.recipe import Recipe

# Sharper than cross-entropy, so that the attack goes for the nearest wrong class and not for all at once.
_SHARPNESS = 2.0
# The q of the generalised cross-entropy (1 − p^q) / q of Zhang and Sabuncu (2018).
_GIVING_UP = 0.7
# q grows from zero, which is cross-entropy: a model that has had no time to learn must not let go of anything.
_STEPS_BEFORE_GIVING_UP = 200

Embedding = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]


@dataclass
class Losses:
    """In each loss, `ramp` is the share of the radius that the warm-up has reached."""

    trainer: Trainer
    recipe: Recipe

    def fast(self, x: Tensor, labels: Tensor, ramp: float, step: int) -> Tensor:
        """Training on the examples alone, with a bounded loss.

        Cross-entropy spends the model on images that it will never hold. This loss lets go of them.
        """

        def soft_error(images: Tensor) -> Tensor:
            logits = _SHARPNESS * AsLogits()(self.trainer.classifier.logits(images))
            rivals = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
            return rivals - logits.gather(1, labels[:, None])[:, 0]

        logits = AsLogits()(self.trainer.logits(self.examples(x, soft_error, ramp)))
        q = _GIVING_UP * min(ramp, (step + 1) / _STEPS_BEFORE_GIVING_UP)
        return -torch.expm1(-q * F.cross_entropy(logits, labels, reduction="none")).mean() / q

    def trades(self, x: Tensor, labels: Tensor, ramp: float) -> Tensor:
        """TRADES (Zhang et al. 2019): right on the clean image, and the same answer on the example."""
        classifier = self.trainer.classifier
        with torch.no_grad():
            answer = AsLogits()(classifier.logits(x))
        examples = self.examples(x, lambda images: _divergence(answer, AsLogits()(classifier.logits(images))), ramp)
        # One pass, so that batch normalisation treats both halves alike, as it will in use.
        clean, attacked = AsLogits()(self.trainer.logits(torch.cat([x, examples]))).chunk(2)
        assert self.recipe.trades_weight is not None
        return F.cross_entropy(clean, labels) + self.recipe.trades_weight * _divergence(clean, attacked).mean()

    def fare(self, x: Tensor, original: Tensor, embedding: Embedding, ramp: float) -> Tensor:
        """FARE (Schlarmann et al. 2024): the example's embedding stays near the `original` one of the clean image."""

        def distance(run: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
            return (embedding(run, images) - original).square().sum(1)

        examples = self.examples(x, lambda images: distance(self.trainer.classifier.logits, images), ramp)
        return distance(self.trainer.logits, examples).mean()

    def examples(self, clean: Tensor, objective: Callable[[Tensor], Tensor], ramp: float) -> Tensor:
        """Raise `objective` from a random start, within the radius and the pixel range."""
        eps = ramp * self.recipe.eps
        order = self.recipe.norm
        steps = self.recipe.attack_steps
        bounds = clip_bounds(self.trainer.classifier, clean.device)
        # In L2, a start on the sphere would spend the radius on a direction that does nothing.
        start = 2 * torch.rand_like(clean) - 1 if order == torch.inf else unit(torch.randn_like(clean)) / 4
        x = (clean + eps * start).clamp(*bounds)
        for _ in range(steps):
            x.requires_grad_()
            direction = steepest(input_gradient(objective(x).sum(), x), order)
            x = project(x.detach() + eps * min(1.25, 2 / steps) * direction, clean, eps, order).clamp(*bounds)
        return x


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """The Kullback–Leibler divergence of each image's answers, from logits."""
    return F.kl_div(attacked.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True).sum(1)
