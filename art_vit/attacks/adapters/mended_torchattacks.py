"""torchattacks' classes with their faults mended. Import this only when it is needed: torchattacks is slow to load."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor, nn
from torchattacks.attack import Attack

from art_vit.estimators.scores import margins
from art_vit.threats.geometry import per_image

_CLASSES_FOR_DLR = 4
_LEAST_JUDGING_DRAWS = 16
# With fewer, luck often lets a weaker attack's example replace a stronger one's.
_DRAWS_BETWEEN_ATTACKS = 400


class MostOftenWrong:
    """For each image, the point offered so far that fools a random model on the most fresh draws."""

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor, nb_draws: int) -> None:
        self._model = model
        self._labels = labels
        self._nb_draws = nb_draws
        self.points = images.clone()
        self._score = images.new_full((len(images),), -1.0)

    def undecided(self) -> Tensor:
        """The images that the model still gets right on some draw."""
        return (self._score < self._nb_draws).nonzero()[:, 0]

    @torch.no_grad()
    def offer(self, rows: Tensor, points: Tensor) -> None:
        drawn = torch.stack([margins(self._model(points), self._labels[rows]) for _ in range(self._nb_draws)])
        # The mean margin only breaks ties.
        score = (drawn < 0).sum(0) + 0.5 * (-drawn.mean(0)).sigmoid()
        better = score > self._score[rows]
        self.points[rows[better]] = points[better]
        self._score[rows[better]] = score[better]


class APGD(torchattacks.APGD):
    """APGD that picks its best point, and declares success, on a mean over the draws of a random model.

    Upstream averages only the gradient. On a model that is not random this is upstream's attack.
    """

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        if self.eot_iter == 1 and getattr(self.model, "is_deterministic", True):
            return super().forward(images, labels)
        best = MostOftenWrong(self.model, images, labels, max(_LEAST_JUDGING_DRAWS, 2 * self.eot_iter))
        for _ in range(self.n_restarts):
            rows = best.undecided()
            if len(rows):
                run = _AveragedRun(self, images[rows])
                highest_loss = run.attack_single_run(images[rows], labels[rows])[0]
                for points in (highest_loss, run.most_wrong, run.latest):
                    best.offer(rows, points.detach())
        return best.points


class _AveragedRun(torchattacks.APGD):
    """One run of upstream's loop, which reads the loss of a step's last draw. That is made the mean of all."""

    def __init__(self, attack: APGD, images: Tensor) -> None:
        settings = {name: getattr(attack, name) for name in ("norm", "eps", "steps", "eot_iter")}
        # "dlr" is the one loss that upstream looks up on the instance.
        super().__init__(attack.model, loss="dlr", rho=attack.thr_decr, **settings)
        self._uses_dlr = attack.loss == "dlr"
        self.latest = self.most_wrong = images
        self._most_misses = images.new_zeros(len(images))
        self._draws: list[tuple[Tensor, Tensor]] = []

    def __setattr__(self, name: str, value: Any) -> None:
        # Upstream searches each new attribute for nested attacks, and keeps a reference to it for good.
        object.__setattr__(self, name, value)

    def get_logits(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.latest = inputs.detach().clone()
        return super().get_logits(inputs, *args, **kwargs)

    def dlr_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = super().dlr_loss(logits, labels) if self._uses_dlr else F.cross_entropy(logits, labels, reduction="none")
        self._draws.append((loss.detach(), (logits.argmax(1) != labels).float()))
        if len(self._draws) < self.eot_iter:
            return loss
        mean_loss, misses = (torch.stack(values).mean(0) for values in zip(*self._draws, strict=True))
        self._draws.clear()
        self.most_wrong = torch.where(per_image(misses >= self._most_misses, self.latest), self.latest, self.most_wrong)
        self._most_misses = torch.maximum(misses, self._most_misses)
        return mean_loss + (loss - loss.detach())


class APGDT(torchattacks.APGDT):
    """Targeted APGD that takes the plain difference of two logits where there are too few classes for DLR."""

    def dlr_loss_targeted(self, logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        if logits.shape[1] >= _CLASSES_FOR_DLR:
            return super().dlr_loss_targeted(logits, labels, targets)
        return (logits.gather(1, targets[:, None]) - logits.gather(1, labels[:, None]))[:, 0]


class BestOnAverage(Attack):
    """`MultiAttack` for a random model: an image is set aside only when it is wrong on all of many draws."""

    def __init__(self, attacks: Sequence[APGD]) -> None:
        super().__init__("BestOnAverage", attacks[0].model)
        self.attacks = list(attacks)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        best = MostOftenWrong(self.model, images, labels, _DRAWS_BETWEEN_ATTACKS)
        for attack in self.attacks:
            rows = best.undecided()
            if len(rows):
                best.offer(rows, attack(images[rows], labels[rows]))
        return best.points


def rand_version(model: nn.Module, n_classes: int, **settings: Any) -> BestOnAverage:
    """AutoAttack for random models. The DLR loss needs three classes."""
    losses = ["ce", "dlr"] if n_classes >= 3 else ["ce"]
    return BestOnAverage([APGD(model, loss=loss, eot_iter=20, **settings) for loss in losses])


class AutoAttack(torchattacks.AutoAttack):
    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        if self.version == "rand":
            self._autoattack = rand_version(model, self.n_classes, eps=self.eps, norm=self.norm)
            self.eot_iter = 20


class CW(torchattacks.CW):
    """C&W with a margin that runs on a GPU. Upstream, here and in `UPGD`, indexes a CPU matrix with the labels."""

    def f(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return margins(outputs, labels, self.targeted).clamp_min(-self.kappa)


class UPGD(torchattacks.UPGD):
    def margin_loss(self, images: Tensor, labels: Tensor, target_labels: Tensor | None) -> Tensor:
        goals = labels if target_labels is None else target_labels
        return -margins(self.get_logits(images), goals, self.targeted).clamp_min(0).sum()


MENDED = {kind.__base__: kind for kind in (APGD, AutoAttack, CW, UPGD)}
