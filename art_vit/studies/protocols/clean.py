"""Clean accuracy, on images that were chosen without regard to the answers."""

from collections.abc import Iterator

import numpy as np

from art_vit.estimators.inputs import checked_images
from art_vit.estimators.traits import observe
from art_vit.evaluation import Goal, Share
from art_vit.evaluation.intervals import share
from art_vit.evaluation.judging import commonest, drawn_labels
from art_vit.studies.planning import Planner, count_settings
from art_vit.studies.protocols.base import Price, Pricing, Protocol, Shard
from art_vit.studies.records import Cell, Outcome, Stored, Work
from art_vit.studies.sections import Section, Settings


class Clean(Protocol[Section, Work]):
    kind = "clean"
    order = 15
    image_set = "clean"

    def count(self, study: Settings) -> int:
        return sum(count_settings(study, model) for model in study.targets)

    def plan(self, planner: Planner) -> Iterator[Cell[Work]]:
        for model in planner.study.targets:
            yield from map(planner.clean_cell, planner.all_settings(model))

    def compute(self, work: Work, shard: Shard) -> Outcome:
        estimator = shard.targets.estimator(work["target"])
        answers = drawn_labels(estimator, checked_images(estimator, shard.x), work["draws"], shard.batch_size)
        usual = commonest(answers)
        others = usual.tolist()
        if len(set(others)) == 1:
            # Only images of noise can show whether the model has another answer.
            others = list(observe(estimator, shard.x[:1]).probe_classes)
        columns = {"clean_correct": Goal(shard.task.labels).correct(answers).sum(0), "answer": usual}
        return Outcome(columns | {"has_other_answer": (np.array(others)[:, None] != usual).any(0)})

    def read(self, stored: Stored[Work]) -> Share:
        return share(stored.columns["clean_correct"] / stored.cell.work["draws"])

    def price(self, work: Work, pricing: Pricing) -> Price:
        return pricing.of(work["target"], verdicts=pricing.passes(work["target"], work["draws"]))

    def revision(self, work: Work) -> int:
        """No attack and no judge takes part, so their corrections change nothing here."""
        return 0
