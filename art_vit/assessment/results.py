"""What an assessment found. Every figure is computed from the per-image records of the shards that are finished."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from art_vit.estimators.inputs import layout_of
from art_vit.estimators.traits import Traits
from art_vit.evaluation.cascade import Arrays
from art_vit.evaluation.figures import Figure
from art_vit.evaluation.intervals import Share
from art_vit.evaluation.judging import commonest
from art_vit.evaluation.plans import Plan, Setup
from art_vit.evaluation.requirements import Check, Requirement
from art_vit.evaluation.worst_case import ThreatFigure, clean_figure, per_image
from art_vit.plurals import counted
from art_vit.threats.access import CLEAN, PROVED

RUNNING = "running"
STOPS = {
    "settled": "It stopped early, because it was already clear whether each requirement is met.",
    "calls": "It stopped when it had used the calls that it was allowed.",
    "minutes": "It stopped when its time was up.",
    "dry_run": "This was a dry run.",
    RUNNING: "It has not ended.",
}


class Example(NamedTuple):
    """An image that the weakest attacker so far broke, as (C, H, W) in 0…1."""

    row: int
    threat: str
    clean: np.ndarray
    attacked: np.ndarray
    answer: int


@dataclass
class Assessment:
    """
    :param images: The indices in `x` of the images that count in every figure. After a limit, a cheaper figure has
        more, which come after these. Each threat model has its own `images`.
    :param figures: The clean accuracy, and then each threat model's, with their classes and repeated submissions.
    :param proved: The lower bound, where the model offers a proof. It is also `self["proved"]`.
    :param untested: For each other threat model, why it has no figure.
    :param stopped: Why fewer than `nb_planned` images are finished: a key of `STOPS`.
    :param passes: The images that went through a model in this start. `calls` are an endpoint's, retries included.
    """

    plan: Plan
    traits: Traits
    nb_planned: int
    images: np.ndarray = field(repr=False)
    figures: dict[str, Figure] = field(repr=False)
    threat_models: dict[str, ThreatFigure] = field(repr=False)
    checks: list[Check]
    examples: list[Example] = field(repr=False)
    untested: dict[str, str] = field(default_factory=dict)
    proved: ThreatFigure | None = field(default=None, repr=False)
    warnings: list[str] = field(default_factory=list)
    stopped: str | None = None
    cost: str = ""
    passes: int = 0
    calls: int | None = None
    seconds: float = 0.0

    def __getitem__(self, threat_model: str) -> ThreatFigure:
        if threat_model in self.untested:
            raise KeyError(f"There is no figure for {threat_model!r}. {self.untested[threat_model]}")
        return self.proved if self.proved and threat_model == PROVED else self.threat_models[threat_model]

    @property
    def labels(self) -> np.ndarray:
        return self.figures[CLEAN].labels[: len(self.images)]

    @property
    def clean(self) -> Share:
        return self.figures[CLEAN].share

    @property
    def clean_accuracy(self) -> float:
        return self.clean.value

    @property
    def met(self) -> bool | None:
        """Whether every requirement is met. None where there is none."""
        is_met = self.stopped != RUNNING and all(check.status == "met" for check in self.checks)
        return is_met if self.checks else None

    def __str__(self) -> str:
        plan = self.plan
        budget = (
            f", and an attack may spend {counted(plan.effort.max_queries, 'query')} on an image" if plan.asks else ""
        )
        lines = [
            "Each figure is the share of the images that the model gets right, with its 95% interval. The allowed "
            f"change is {plan.change}{budget}. {STOPS.get(self.stopped or '', '')}".strip()
        ]
        lines += [figure.lines for figure in self.figures.values()]
        if baseline := self.figures[CLEAN].baseline:
            lines.append(f"Always answering the commonest class would score {baseline:.1%}.")
        if not self.clean.count:
            lines = [f"No image was finished, so there is no figure. {STOPS.get(self.stopped or '', '')}".strip()]
        return "\n".join([*lines, *map(str, self.checks), *(f"Warning: {text}" for text in self.warnings)])


class FinishedShard(NamedTuple):
    images: np.ndarray
    labels: np.ndarray
    records: Arrays


def gathered(
    setup: Setup,
    shards: list[FinishedShard],
    nb_planned: int,
    require: Sequence[Requirement],
    data_classes: Sequence[int] = (),
    class_names: Sequence[str] | None = None,
) -> Assessment:
    """`data_classes` are the classes of all the data, each of which a requirement for every class concerns."""
    plan = setup.plan
    draws = plan.effort.draws
    images = np.array([index for shard in shards for index in shard.images], np.int64)
    is_random = setup.traits.is_random or any(shard.records["is_random"] for shard in shards)
    facts: dict[str, Any] = {"is_random": is_random, "class_names": class_names, "data_classes": data_classes}
    worst = {}
    for name in plan.figures:
        columns = per_image([shard.records for shard in shards if f"{name} held" in shard.records], [name])
        count = len(columns["label"])
        worst[name] = ThreatFigure.of(name, columns, plan.change, draws, count == nb_planned)
        worst[name].images = images[:count]
    columns = per_image([shard.records for shard in shards])
    figures = {CLEAN: clean_figure(columns, draws, is_final=len(images) == nb_planned, **facts)}
    figures |= {name: each.figure(**facts) for name, each in worst.items()}
    checks = [Check.of(each, figures[each.figure]) for each in require]
    examples = _examples(shards, setup)
    images = min((each.images for each in worst.values()), key=len)
    proved = worst.pop(PROVED, None)
    return Assessment(plan, setup.traits, nb_planned, images, figures, worst, checks, examples, setup.untested, proved)


def _examples(shards: list[FinishedShard], setup: Setup) -> list[Example]:
    estimator = setup.estimator
    found: list[Example] = []
    start = 0
    shown = [next((name for name in setup.plan.threat_models if f"{name} held" in each.records), "") for each in shards]
    for shard, threat in zip(shards, shown, strict=True):
        if not threat or threat != shown[0]:
            break
        rows, clean, attacked, answers = (
            shard.records[f"example {name}"] for name in ("rows", "clean", "attacked", "answers")
        )
        if len(rows):
            low, high = (clean.min(), clean.max()) if estimator.clip_values is None else estimator.clip_values
            axis = 1 if layout_of(estimator) else -1
            clean, attacked = (
                np.moveaxis((each - low) / np.maximum(high - low, 1e-12), axis, 1) for each in (clean, attacked)
            )
        found += map(Example, (start + rows).tolist(), repeat(threat), clean, attacked, commonest(answers).tolist())
        start += len(shard.images)
    return found
