"""An estimator as the module that torchattacks expects."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from art_vit.attacks.adapters.gradient_watch import GradientWatch
from art_vit.errors import UserError
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.composed import ComposedModule, outputs
from art_vit.estimators.gradients import input_gradient
from art_vit.estimators.inputs import clip_bounds
from art_vit.estimators.scores import AsLogits, goal_reached, top_classes


class UnitRangeModule(ComposedModule):
    """Channels first, pixels in 0…1, logits out. Each gradient that is taken through it is checked."""

    def __init__(self, estimator: TensorClassifier) -> None:
        super().__init__([estimator])
        self.low, self.high = clip_bounds(estimator, estimator.device)
        self._as_logits = AsLogits()
        self.watched: WatchedBatch | None = None

    @cached_property
    def is_deterministic(self) -> bool:  # type: ignore[override]
        return self.estimators[0].is_deterministic

    @property
    def span(self) -> float:
        span = self.high - self.low
        if not span.isfinite().all() or span.min() != span.max():
            raise UserError("torchattacks needs one pixel range for all channels. Give the estimator `clip_values`.")
        return float(span.max())

    def from_estimator(self, x: Tensor) -> Tensor:
        x = ((x - self.low) / (self.high - self.low)).clamp(0, 1)
        return x if self.estimators[0].channels_first else x.movedim(3, 1).contiguous()

    def to_estimator(self, x: Tensor) -> Tensor:
        return torch.addcmul(
            self.low, x if self.estimators[0].channels_first else x.movedim(1, 3), self.high - self.low
        )

    def logits(self, x: Tensor) -> Tensor:
        return self._as_logits(outputs(self.estimators[0], self.to_estimator(x)))

    def forward(self, x: Tensor) -> Tensor:
        wants_gradient = torch.is_grad_enabled() and x.requires_grad
        logits = _CheckedPass.apply(x, self) if wants_gradient else self.logits(x)
        # torchattacks' CW needs logits above zero, and its Square writes into them.
        return logits - (logits.detach().amin(1, keepdim=True) - 1).clamp(-1e4, 0)


class WatchedBatch:
    """Tells `watch` of the images that are short of the goal, and have no gradient in any backward pass of a point."""

    def __init__(self, watch: GradientWatch, clean: Tensor, labels: Tensor, targeted: bool) -> None:
        self._watch = watch
        self._clean = clean
        self._labels = labels
        self._targeted = targeted
        self._last: tuple[Tensor, Tensor, Tensor] | None = None

    def see(self, points: Tensor, logits: Tensor, gradient: Tensor) -> None:
        flat = ~gradient.flatten(1).any(1)
        if self._last is not None:
            # DeepFool and FAB ask for one class's gradient after another, and one logit may well be constant.
            flat &= self._last[2] if len(flat) == len(self._last[2]) else True
        self._last = points.detach(), logits.detach(), flat

    def end_pass(self) -> None:
        if self._last is None:
            return
        points, logits, flat = self._last
        self._last = None
        if not flat.any():
            return
        labels = self._labels
        if len(points) != len(labels):
            # The attack has set some images aside, without saying which.
            labels = labels[torch.cdist(points.flatten(1), self._clean.flatten(1)).argmin(1)]
        self._watch.note(int((flat & ~goal_reached(top_classes(logits), labels, self._targeted, None)).sum()))


class _CheckedPass(torch.autograd.Function):
    """Raises for a gradient that is missing or not finite, and keeps `backward()` away from the model's weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, module: UnitRangeModule) -> Tensor:
        ctx.watched = module.watched
        if ctx.watched is not None:
            ctx.watched.end_pass()
        with torch.enable_grad():
            points = x.detach().requires_grad_()
            logits = module.logits(points)
        ctx.save_for_backward(points, logits)
        return logits.detach().clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        points, logits = ctx.saved_tensors
        with torch.enable_grad():
            gradient = input_gradient((logits * weights).sum(), points, retain_graph=True)
        if ctx.watched is not None:
            ctx.watched.see(points, logits, gradient)
        return gradient, None
