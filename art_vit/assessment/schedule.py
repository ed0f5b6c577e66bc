"""The images, a shard at a time, until the requirements are settled or a limit is reached."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from art_vit.assessment.costs import Costs
from art_vit.assessment.identity import is_reusable, is_same_model, key_of, record_model
from art_vit.assessment.journal import Journal
from art_vit.assessment.results import FinishedShard, gathered
from art_vit.assessment.workers import Shard, Workers
from art_vit.estimators.consistency import InconsistentModelError, watching
from art_vit.estimators.inputs import checked_images
from art_vit.evaluation.cascade import Arrays
from art_vit.evaluation.plans import Setup
from art_vit.evaluation.requirements import Requirement
from art_vit.evaluation.sampling import Images
from art_vit.progress import progress
from art_vit.runs.limits import LIMIT_ERRORS, Spending, limit_behind
from art_vit.runs.store import digest

_BYTES_OF_EXAMPLES = 10**8


@dataclass
class Schedule:
    """Only finished shards count, in their order, and no limit changes a shard.

    Some attacks learn from all the images of a shard, so a smaller one would weaken them. A run that a limit stops
    therefore has the first results of the whole run, and no others.

    :param order: The indices of the images to assess, in a random order, so that any first few are a fair sample.
    :param settling: The requirements that end the work once all are settled.
    """

    setup: Setup
    x: Images
    labels: np.ndarray
    order: np.ndarray
    shard_size: int
    settling: list[Requirement]
    finished: list[FinishedShard] = field(default_factory=list)
    started_afresh: bool = False

    def run(self, workers: Workers, spending: Spending, costs: Costs, out: Path | None, verbose: bool) -> str | None:
        """Return why it stopped before the last image, if it did."""
        # Work on a model that may change unseen serves only to finish the very same assessment.
        options = [] if is_reusable(self.setup) else [self.order.tolist(), self.settling]
        journal = Journal(out, "" if out is None else digest(key_of(self.setup), options))
        try:
            if out is not None:
                self._check_earlier_work(journal)
            with progress(total=len(self.order), title="Images", unit="image", verbose=verbose, miniters=0) as bar:
                # A shard may take an hour, in which the count of images stands still.
                spending.meter.on_count = partial(_show_passes, bar)
                for shard, records in self._results(workers, spending, costs, journal):
                    images = self.order[shard.start : shard.start + len(shard.x)]
                    self.finished.append(FinishedShard(images, shard.labels, self._with_room_for_examples(records)))
                    bar.update(len(images))
                    if self._is_settled():
                        break
        except LIMIT_ERRORS as error:
            return limit_behind(error)
        except InconsistentModelError:
            journal.set_aside()
            raise
        if not is_reusable(self.setup):
            journal.set_aside()
        return "settled" if len(self.finished) < len(self._starts) else None

    @property
    def _starts(self) -> range:
        return range(0, len(self.order), self.shard_size)

    def _results(
        self, workers: Workers, spending: Spending, costs: Costs, journal: Journal
    ) -> Iterator[tuple[Shard, Arrays]]:
        while starts := self._starts[len(self.finished) :]:
            # Workers share the calls that are left, so one that is sure to finish is better than two that are not.
            affordable = spending.calls_left / costs.at_most(self.shard_size)[0]
            wave = [self._shard(start, journal) for start in starts[: int(np.clip(affordable, 1, workers.count))]]
            yield from zip(wave, workers.run(wave), strict=True)

    def _is_settled(self) -> bool:
        if not self.settling:
            return False
        classes = np.unique(self.labels).tolist()
        checks = gathered(self.setup, self.finished, len(self.order), self.settling, classes).checks
        return all(check.status in ("met", "failed") for check in checks)

    def _check_earlier_work(self, journal: Journal) -> None:
        """Keep it only if the model behaves as it did. Otherwise record how it behaves now."""
        shards = (self._shard(start, journal) for start in self._starts if journal.has_work_at(start))
        with watching():
            if shard := next((shard for shard in shards if shard.steps.was_begun), None):
                if is_same_model(self.setup, shard.x, shard.steps, journal.of_model):
                    return
                self.started_afresh = True
                journal.set_aside()
            record_model(self.setup, self._shard(0, journal).x, journal.of_model)

    def _with_room_for_examples(self, records: Arrays) -> Arrays:
        """Drop the shard's pictures once there are enough, since those of large images would fill the memory."""
        if sum(shard.records["example clean"].nbytes for shard in self.finished) < _BYTES_OF_EXAMPLES:
            return records
        empty = {f"example {name}": records[f"example {name}"][:0].copy() for name in ("rows", "clean", "attacked")}
        return records | empty | {"example answers": records["example answers"][:, :0]}

    def _shard(self, start: int, journal: Journal) -> Shard:
        indices = self.order[start : start + self.shard_size]
        x = checked_images(self.setup.estimator, self.x[indices])
        labels = self.labels[indices]
        return Shard(start, x, labels, journal.steps(start, x, labels))


def _show_passes(bar: Any, passes: int) -> None:
    bar.set_postfix_str(f"{passes:,} passes", refresh=False)
    bar.update(0)
