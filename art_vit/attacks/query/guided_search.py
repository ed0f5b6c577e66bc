"""A score search in which surrogate models propose the directions."""

from functools import partial

import torch
import torch.nn.functional as F
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.gradient.ensemble_attack import AttackedModel
from art_vit.attacks.query.search import ScoreSearch, SearchProblem
from art_vit.estimators.oracle import Oracle


class GuidedSearch(ScoreSearch):
    """Also reads which class the target would give next, and takes the surrogates' gradients.

    :ivar latest_logits: The target's answers to the points last asked about.
    """

    def __init__(
        self,
        oracle: Oracle,
        problem: SearchProblem,
        margin: float,
        aaa_period: float | None,
        surrogates: list[PyTorchClassifier],
    ) -> None:
        self.nb_classes: int = surrogates[0].nb_classes
        super().__init__(oracle, problem, margin, aaa_period, odds=False)
        self.clean_logits = self.latest_logits
        self.nb_surrogates = len(surrogates)
        self._surrogates = [AttackedModel(surrogate, None, nb_draws=1) for surrogate in surrogates]
        self._channel_axis = 1 if surrogates[0].channels_first else 3

    def margin_mix(self, ids: Tensor, logits: Tensor) -> Tensor:
        """The weights of the classes in the margin to lower, with the rival that leads in the target's `logits`."""
        labels = self.labels[ids]
        rivals = logits.scatter(1, labels[:, None], -torch.inf).argmax(1)
        mix = (F.one_hot(labels, self.nb_classes) - F.one_hot(rivals, self.nb_classes)).float()
        return -mix if self._problem.targeted else mix

    def random_mix(self, count: int) -> Tensor:
        return 2 * self.uniform(count, self.nb_classes) - 1

    def gradients(self, surrogate: int, ids: Tensor, points: Tensor, mixes: Tensor) -> Tensor:
        """At each point, the gradient of one surrogate's logits, weighted by that point's mix."""
        model = self._surrogates[surrogate]
        inputs = points.movedim(1, self._channel_axis)
        batches = zip(inputs.split(self.batch_size), mixes.split(self.batch_size), strict=True)
        parts = [model.gradient(batch, partial(torch.mul, mix))[1] for batch, mix in batches]
        return self.on_free_pixels(ids, torch.cat(parts).movedim(self._channel_axis, 1).contiguous())

    def loss(self, ids: Tensor, logits: Tensor) -> Tensor:
        # A column for rejections is no class of the surrogates.
        self.latest_logits = logits[:, : self.nb_classes]
        return super().loss(ids, logits)
