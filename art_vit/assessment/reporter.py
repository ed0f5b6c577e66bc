"""Telling the user where an assessment stands: the likely cost of the rest, and each figure as it settles."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from art_vit.assessment.cautions import cautions_of
from art_vit.assessment.costs import Forecast
from art_vit.assessment.results import RUNNING, Assessment, gathered
from art_vit.assessment.schedule import Schedule
from art_vit.estimators.inputs import checked_images
from art_vit.evaluation.cascade import Cascade
from art_vit.evaluation.worst_case import ThreatFigure, per_image
from art_vit.runs.limits import LIMIT_ERRORS
from art_vit.threats import Goal

_NB_TRIED = 8
_STARTED_AFRESH = "The model's answers have changed since the earlier work in this folder was done, so none was reused."


@dataclass
class Reporter:
    """`began` is on the clock of `time.monotonic`."""

    schedule: Schedule
    forecast: Forecast
    class_names: Sequence[str] | None
    nb_copies: int
    began: float
    verbose: bool
    on_stage: Callable[[Assessment], object] | None
    _cost: str = ""
    _told: set[object] = field(default_factory=set)

    def begin(self, is_dry_run: bool) -> None:
        """Where gradient attacks run, the estimate waits for their first images, or in a dry run tries a few."""
        setup = self.schedule.setup
        count = len(self.schedule.order)
        self._tell(str(setup.traits))
        if setup.early_threats and not is_dry_run:
            return
        white_box = None
        with suppress(*LIMIT_ERRORS):
            white_box = self._tried_on_a_few() if setup.early_threats else None
        nb_late = count if setup.query_threats else 0
        self._cost = self.forecast.statement(count, nb_late, self.schedule.shard_size, white_box)
        self._tell(self._cost)

    def after_stage(self) -> None:
        schedule = self.schedule
        count = len(schedule.order)
        if schedule.nb_images(schedule.nb_complete) == count:
            return
        result = self.result(RUNNING)
        for name, figure in result.figures.items():
            if figure.is_final and name not in self._told:
                self._told.add(name)
                self._tell(figure.lines)
        # After the first shard of each stage.
        if (stage := bool(schedule.nb_complete)) not in self._told and (stage or schedule.setup.early_threats):
            self._told.add(stage)
            nb_early = count - schedule.nb_images(len(schedule.finished))
            nb_late = count - schedule.nb_images(schedule.nb_complete)
            white_box = result.threat_models.get("white_box")
            statement = self.forecast.statement(nb_early, nb_late, schedule.shard_size, white_box)
            self._cost = self._cost or statement
            self._tell(statement)
        if self.on_stage is not None:
            self.on_stage(result)

    def result(self, stopped: str | None) -> Assessment:
        schedule = self.schedule
        spending = self.forecast.spending
        classes = np.unique(schedule.labels).tolist()
        count = len(schedule.order)
        result = gathered(schedule.setup, schedule.finished, count, schedule.requirements, classes, self.class_names)
        result.stopped = stopped
        result.cost = self._cost
        result.passes = spending.meter.passes
        result.seconds = time.monotonic() - self.began
        result.calls = spending.calls
        result.warnings = cautions_of(result, schedule.setup, self.nb_copies)
        if schedule.started_afresh:
            result.warnings.append(_STARTED_AFRESH)
        return result

    def _tried_on_a_few(self) -> ThreatFigure:
        setup = self.schedule.setup
        few = self.schedule.order[:_NB_TRIED]
        cascade = Cascade(setup, checked_images(setup.estimator, self.schedule.x[few]), Goal(self.schedule.labels[few]))
        with self.forecast.measuring(len(few), is_early=True):
            columns = per_image([cascade.run(is_early=True)])
        return ThreatFigure.of(setup.early_threats[-1], columns, setup.plan.change, setup.plan.effort.draws)

    def _tell(self, text: str) -> None:
        if self.verbose:
            tqdm.write(text, file=sys.stderr)
