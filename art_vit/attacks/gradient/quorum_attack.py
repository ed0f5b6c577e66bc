"""The base of the attacks that fool as many members of an ensemble as its rule asks for."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from art_vit.attacks.gradient.ensemble_attack import AttackedModel, EnsembleAttack
from art_vit.attacks.gradient.gaps import Gaps, Pairs, Quorum, Reading
from art_vit.estimators.scores import goal_reached, top_classes
from art_vit.threats.geometry import per_image

# A random model's gap counts as smaller by this many standard deviations.
LUCKY_DEVIATIONS = 2.0
_COMPARING_DRAWS = 32


class Outcome:
    """What a search has found so far.

    :ivar best: For each image, the point that fools the models, or else the one that comes nearest.
    :ivar done: The images whose point is confirmed.
    """

    def __init__(self, gaps: Gaps, clean: Tensor) -> None:
        self._gaps = gaps
        self._clean = clean
        self._images = torch.arange(len(clean), device=clean.device)
        self.least_margin = clean.new_full((len(clean),), torch.inf)
        self.best = clean.clone()
        self.done = torch.zeros_like(self.least_margin, dtype=torch.bool)

    def may_go_further(self) -> Tensor:
        """The images on which enough members are fooled, at least on some draws."""
        return self.done | (self.least_margin < LUCKY_DEVIATIONS * self._gaps.noise(self._images))

    def note(self, pairs: Pairs, x: Tensor, reading: Reading) -> bool:
        """Keep each image's best point. Return whether an image may be newly done."""
        self.least_margin.scatter_reduce_(0, pairs.images, reading.margin, "amin")
        self._keep(pairs.images, x, reading.margin <= self.least_margin[pairs.images])
        return self.finish(pairs, x, reading)

    def finish(self, pairs: Pairs, x: Tensor, reading: Reading) -> bool:
        """Confirm the points that have crossed the boundary. Return whether there are any."""
        crossed = reading.has_crossed.nonzero()[:, 0]
        if not len(crossed):
            return False
        pairs = pairs.only(crossed)
        fools = self._gaps.confirm(pairs, x[crossed])
        self._keep(pairs.images, x[crossed], fools)
        self.done.index_fill_(0, pairs.images[fools], True)
        return True

    def _finish_clean(self, pairs: Pairs) -> None:
        """Finish the images that fool the models as they are. The first pairs must be one for each image."""
        for rows in self._images.split(self._gaps.batch_size):
            self.finish(pairs.only(rows), self._clean[rows], self._gaps.at_clean(pairs.only(rows)))

    def _unbroken_batches(self, rows: Tensor, images: Tensor) -> Iterator[Tensor]:
        """Batches of `rows`, which skip each row whose entry in `images` is done by then."""
        while len(rows := rows[~self.done[images[rows]]]):
            yield rows[: self._gaps.batch_size]
            rows = rows[self._gaps.batch_size :]

    def _keep(self, images: Tensor, x: Tensor, chosen: Tensor) -> None:
        """Make the chosen points the results. Of several for one image the first counts, or a GPU would mix them."""
        same_image = (images[:, None] == images) & chosen
        rows = (chosen & ~same_image.tril(-1).any(1)).nonzero()[:, 0]
        self.best[images[rows]] = x[rows]


class QuorumAttack(EnsembleAttack):
    """Runs a search for each quorum that counts under the ensemble's rule. A single model needs one search."""

    @abstractmethod
    def _search(
        self, models: Sequence[AttackedModel], clean: Tensor, labels: Tensor, free: Tensor | None, quorum: Quorum
    ) -> Outcome:
        """Look for points that fool a quorum of the models."""

    def _ticks(self) -> int:
        return 1

    def _perturb(self, members: list[AttackedModel], clean: Tensor, labels: Tensor, tick: Callable[[], Any]) -> Tensor:
        rule = self.estimator.rule if len(members) > 1 else "random"
        free = members[0].free
        everyone = torch.arange(len(clean), device=clean.device)

        def search(models: Sequence[AttackedModel], rows: Tensor, size: int, is_vote: bool = False) -> Outcome:
            quorum = Quorum(size, exclusive=is_vote or self.targeted)
            return self._search(models, clean[rows], labels[rows], None if free is None else free[rows], quorum)

        if rule == "random":
            # Each fooled member counts, so ask for one more of them for as long as that succeeds.
            run = search(members, everyone, 1)
            best = run.best
            rows = everyone
            for quorum in range(2, len(members) + 1):
                rows = rows[run.may_go_further()]
                if not len(rows):
                    break
                run = search(members, rows, quorum)
                best[rows] = self._better(members, labels[rows], best[rows], run.best)
        else:
            size = len(members) if rule == "consensus" else len(members) // 2 + 1
            run = search(members, everyone, size, is_vote=True)
            best = run.best
            rows = everyone[~run.done]
            if rule == "majority" and len(rows):
                # A tie goes to the higher mean probability, which the ensemble's own gradient follows.
                whole = [AttackedModel(self.estimator, None, self.nb_draws)]
                best[rows] = self._better(whole, labels[rows], best[rows], search(whole, rows, 1).best)
                for member in members:
                    member.gradients_taken += whole[0].gradients_taken
        tick()
        return best

    def _better(self, models: Sequence[AttackedModel], labels: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """For each image, the point that fools more of the models and of their draws."""

        def successes(points: Tensor) -> Tensor:
            total = points.new_zeros(len(points))
            for model in models:
                answers = torch.cat([model.answers(x, _COMPARING_DRAWS) for x in points.split(self.batch_size)], 1)
                total += goal_reached(top_classes(answers), labels, self.targeted, None).float().mean(0)
            return total

        return torch.where(per_image(successes(new) > successes(old), new), new, old)
