"""A short attack on one model that also tries the wrong classes behind the best one."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.declaration import Cost
from art_vit.attacks.gradient.ensemble_attack import AttackedModel, EnsembleAttack
from art_vit.estimators.scores import margins
from art_vit.threats.geometry import per_image, project, steepest


class RivalDescent(EnsembleAttack):
    """PGD on the margin with falling steps: one run against the best wrong class, then one for each runner-up.

    On a hardened model, the class that is second on the clean image is often not the easiest one to reach.
    """

    declaration = replace(
        EnsembleAttack.declaration,
        norms=(math.inf, 2.0),
        takes_mask=False,
        cost=lambda attack: Cost(gradients=attack.max_iter * attack.nb_runs),
    )

    def __init__(self, estimator: PyTorchClassifier, eps: float, norm: float, nb_runs: int, **kwargs: Any) -> None:
        self.norm = norm
        self.nb_runs = min(nb_runs, estimator.nb_classes - 1)
        super().__init__(estimator, eps, verbose=False, **kwargs)

    def _perturb(self, members: list[AttackedModel], clean: Tensor, labels: Tensor, tick: Callable[[], Any]) -> Tensor:
        model = members[0]
        best = clean.clone()
        logits = model.draws(clean)
        ranked = logits.mean(0).scatter(1, labels[:, None], -torch.inf).argsort(1, descending=True)
        least, standing = _standing(logits, labels)
        for run in range(self.nb_runs):
            rows = standing.nonzero()[:, 0]
            if not len(rows):
                break
            x = self._descend(model, clean[rows], labels[rows], ranked[rows, run] if run else None)
            margin, standing[rows] = _standing(model.draws(x), labels[rows])
            better = (margin < least[rows]) | ~standing[rows]
            best[rows] = torch.where(per_image(better, x), x, best[rows])
            least[rows] = torch.minimum(margin, least[rows])
        return best

    def _descend(self, model: AttackedModel, clean: Tensor, labels: Tensor, rivals: Tensor | None) -> Tensor:
        x = clean.clone()
        rows = torch.arange(len(clean), device=clean.device)

        def objective(logits: Tensor) -> Tensor:
            if rivals is None:
                return -margins(logits, labels[rows])
            return logits.gather(1, rivals[rows, None]) - logits.gather(1, labels[rows, None])

        for step in range(self.max_iter):
            logits, gradient = model.gradient(x[rows], objective)
            if model.nb_draws == 1:
                # A model that repeats itself stays fooled. The slack is for half precision.
                unfooled = margins(logits, labels[rows]) > -0.1
                rows = rows[unfooled]
                gradient = gradient[unfooled]
            if not len(rows):
                break
            size = self.eps * (1 + math.cos(math.pi * step / self.max_iter)) / 2
            moved = project(x[rows] + size * steepest(gradient, self.norm), clean[rows], self.eps, self.norm)
            x[rows] = moved.clamp(*self.bounds)
        return x


def _standing(draws: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's mean margin, and whether any draw is right."""
    each = torch.stack([margins(logits, labels) for logits in draws])
    return each.mean(0), (each >= 0).any(0)
