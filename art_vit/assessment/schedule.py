"""The images, a shard at a time, until the requirements are settled or a limit is reached."""

import math
from functools import partial
from typing import Any, Protocol

import numpy as np

from art_vit.assessment.costs import Costs, Pace
from art_vit.assessment.identity import answers_as_before
from art_vit.assessment.journal import Journal
from art_vit.assessment.lineups import Setup
from art_vit.assessment.results import FinishedShard, gathered
from art_vit.assessment.workers import Here, Shard, Spending, limit_behind
from art_vit.estimators.inputs import checked_images
from art_vit.estimators.meter import LimitReachedError
from art_vit.evaluation.requirements import Requirement
from art_vit.progress import progress

# The regression attacks learn from all the images of one call, and are weaker on fewer than this.
ENOUGH_TO_LEARN = 32
_USUAL_SHARD = 128
# On a random model, a shard that is too small to learn from must add one image for so many that are finished.
_WORTH_A_WEAKER_ATTACK = 8


class Images(Protocol):
    """An array, or anything that reads images when it is indexed by an array, such as an `ImageStream`."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


class Schedule:
    """Only finished shards count, in their order. So an image that a limit left unattacked is in no figure.

    The shard that a limit cuts off is likelier than others to hold hard images, so the shards are sized to finish, and
    shrink to single images as the limit nears. Leaving out the one image that is under way favours no kind, provided
    that the limit pays for any one image: those that fit into it are equally likely to have come in any order.

    :param order: The indices of the images to assess, in a random order, so that any first few are a fair sample.
    :param settling: The requirements that end the work once all are settled.
    """

    def __init__(
        self,
        setup: Setup,
        x: Images,
        labels: np.ndarray,
        order: np.ndarray,
        journal: Journal,
        settling: list[Requirement],
        costs: Costs,
    ) -> None:
        self._setup = setup
        self._x = x
        self._labels = labels
        self._order = order
        self._journal = journal
        self._settling = settling
        self.finished: list[FinishedShard] = []
        self.resumed = self.started_afresh = False
        self._pace = Pace(costs)
        self._allowed = np.full(2, math.inf)

    def run(self, workers: Here, spending: Spending, verbose: bool) -> str | None:
        """Return why it stopped before the last image, if it did."""
        try:
            self._check_earlier_work()
            self._allowed = spending.left
            with progress(total=len(self._order), title="Images", unit="image", verbose=verbose, miniters=0) as bar:
                # A shard may take an hour, in which the count of images stands still.
                spending.meter.on_count = partial(_show_passes, bar)
                while self._nb_finished < len(self._order):
                    wave = self._next_wave(workers.count, spending.left)
                    before = spending.so_far
                    is_new = not any(shard.steps.was_begun for shard in wave)
                    for shard, records in zip(wave, workers.run(wave), strict=True):
                        images = self._order[shard.start : shard.start + len(shard.x)]
                        self.finished.append(FinishedShard(images, shard.labels, records))
                        bar.update(len(images))
                        if self._nb_finished < len(self._order) and self._is_settled():
                            return "settled"
                    if is_new:
                        self._pace.record([len(shard.x) for shard in wave], (spending.so_far - before) * (1, len(wave)))
        except Exception as error:
            if (limit := limit_behind(error)) is None:
                raise
            return limit
        return None

    @property
    def pays_for_any_image(self) -> bool:
        """Whether the limits would have let an image finish that withstands every attack."""
        return bool((self._pace.if_none_falls(1) <= self._allowed).all())

    @property
    def _nb_finished(self) -> int:
        return sum(len(shard.images) for shard in self.finished)

    def _is_settled(self) -> bool:
        checks = gathered(self._setup, self.finished, len(self._order), self._settling).checks
        return bool(checks) and all(check.status in ("met", "failed") for check in checks)

    def _check_earlier_work(self) -> None:
        shard = self._stored(0)
        if shard is not None:
            self.resumed = answers_as_before(self._setup, shard.x, shard.labels, shard.steps)
            self.started_afresh = not self.resumed
            if self.started_afresh:
                self._journal.set_aside()

    def _stored(self, start: int) -> Shard | None:
        """The shard that an earlier start began here, with these very images."""
        shards = (self._shard(start, stop) for stop in self._journal.stops(start) if start < stop <= len(self._order))
        return next((shard for shard in shards if shard.steps.was_begun), None)

    def _shard(self, start: int, stop: int) -> Shard:
        indices = self._order[start:stop]
        x = checked_images(self._setup.estimator, self._x[indices])
        labels = self._labels[indices]
        return Shard(start, x, labels, self._journal.steps(start, x, labels))

    def _next_wave(self, count: int, left: np.ndarray) -> list[Shard]:
        wave: list[Shard] = []
        start = self._nb_finished
        while len(wave) < count and start < len(self._order):
            shard = self._stored(start)
            if shard is None:
                size = self._size(start, left / (count, 1))
                # The workers share the calls, so a doubtful shard would take from one that might finish.
                if not size or (wave and (self._pace.forecast(size) > left / (count, 1)).any()):
                    break
                shard = self._shard(start, start + size)
            wave.append(shard)
            start += len(shard.x)
        if not wave:
            raise LimitReachedError(("calls", "minutes")[int(np.argmin(left / (self._pace.forecast(1) + 1e-12)))])
        return wave

    def _size(self, start: int, left: np.ndarray) -> int:
        """As many images as are likely to finish within the limits, or else one, which may fall at once."""
        remaining = len(self._order) - start
        # Smaller shards let it stop sooner, where enough of their images are right to learn from.
        usual = _USUAL_SHARD // 2 if self._settling and self._setup.traits.accuracy >= 0.75 else _USUAL_SHARD
        size = math.ceil(remaining / math.ceil(remaining / usual))
        fitting = next((count for count in range(size, 1, -1) if (self._pace.forecast(count) <= left).all()), 1)
        # On a random model only the attacks that learn do well, so a few more images are not worth weakening them.
        is_random = any(shard.records["is_random"] for shard in self.finished)
        least = min(size, ENOUGH_TO_LEARN, self._nb_finished // _WORTH_A_WEAKER_ATTACK)
        return 0 if is_random and fitting < least and self._pace.has_measured else fitting


def _show_passes(bar: Any, passes: int) -> None:
    bar.set_postfix_str(f"{passes:,} passes", refresh=False)
    bar.update(0)
