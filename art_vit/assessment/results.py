"""What an assessment found. Every figure is computed from the per-image records of the shards that are finished."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from art_vit.assessment.journal import Arrays
from art_vit.assessment.lineups import Plan, Setup
from art_vit.assessment.observation import Traits
from art_vit.estimators.interface import Classifier
from art_vit.evaluation.attackers import ALL_THREAT_MODELS
from art_vit.evaluation.faults import knows_one_class, void_reasons
from art_vit.evaluation.intervals import Share, verdict_share
from art_vit.evaluation.requirements import CLEAN, Check, Requirement
from art_vit.plurals import counted
from art_vit.studies.planning import radius_label

CONSTANT = (
    "The model gives one class to every image, as a constant model does, so no attack has anything to break. Check "
    "its weights, the labels and the normalisation, and use images of several classes."
)
STOPS = {
    "settled": "It stopped early, because it was already clear whether each requirement is met.",
    "calls": "It stopped when it had used the calls that it was allowed.",
    "minutes": "It stopped when its time was up.",
    "dry_run": "This was a dry run.",
}
# Of all images. A few that fall to queries alone may be a gradient attack's bad luck, even on a healthy model.
_MISLED_SHARE = 0.03
_LEAST_MISLED = 3


@dataclass
class ThreatFigure:
    """The worst case under one threat model. The arrays have an entry for each of the assessment's `images`.

    :param held: The share of fresh draws on which the model withstood the image's strongest example.
    :param attack: The attack that made that example. It is empty where there was none.
    :param spared: Whether the image withstood gradient attacks, and was therefore spared the long query attacks.
    :param void: Why the figure says nothing of the model. Empty where no check failed.
    """

    share: Share
    held: np.ndarray = field(repr=False)
    attack: np.ndarray = field(repr=False)
    spared: np.ndarray = field(repr=False)
    void: list[str]

    @property
    def robust_accuracy(self) -> float:
        """A share of all the images, right or wrong at first. NaN where a limit left none finished."""
        return self.share.value


class Example(NamedTuple):
    """An image that fell under the first threat model, as (C, H, W) in 0…1. `row` is its place in `images`."""

    row: int
    clean: np.ndarray
    attacked: np.ndarray
    answer: int


@dataclass
class Assessment:
    """
    :param images: The indices in `x` of the images that are finished. No other image counts in any figure.
    :param clean_correct: For each of them, the share of draws that were right with no attack.
    :param untested: For each other threat model, why it has no figure.
    :param stopped: Why fewer than `nb_planned` images are finished: a key of `STOPS`.
    :param passes: The images that went through a model in this start. `calls` are an endpoint's, retries included.
    """

    plan: Plan
    traits: Traits
    nb_planned: int
    images: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    clean_correct: np.ndarray = field(repr=False)
    clean: Share
    threat_models: dict[str, ThreatFigure]
    checks: list[Check]
    examples: list[Example] = field(repr=False)
    untested: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    stopped: str | None = None
    cost: str = ""
    passes: int = 0
    calls: int | None = None
    seconds: float = 0.0
    class_names: list[str] | None = field(default=None, repr=False)

    def __getitem__(self, threat_model: str) -> ThreatFigure:
        if threat_model in self.untested:
            raise KeyError(f"There is no figure for {threat_model!r}. {self.untested[threat_model]}")
        return self.threat_models[threat_model]

    @property
    def clean_accuracy(self) -> float:
        return self.clean.value

    @property
    def met(self) -> bool | None:
        """Whether every requirement is met. None where there is none."""
        return all(check.status == "met" for check in self.checks) if self.checks else None

    def __str__(self) -> str:
        plan = self.plan
        lines = [
            f"Each figure is the share of {counted(len(self.images), 'image')} that the model gets right, with its 95% "
            f"interval. The radius is {radius_label(plan.eps, plan.norm)}, and an attack may spend "
            f"{counted(plan.max_queries, 'query')} on an image. {STOPS.get(self.stopped or '', '')}".strip(),
            f"  {CLEAN:15} {self.clean!s:26} no attack",
        ]
        for name, figure in self.threat_models.items():
            lines.append(f"  {name:15} {figure.share!s:26} the attacker {ALL_THREAT_MODELS[name]}")
        if not len(self.images):
            lines = [f"No image was finished, so there is no figure. {STOPS.get(self.stopped or '', '')}".strip()]
        return "\n".join([*lines, *map(str, self.checks), *(f"Warning: {text}" for text in self.warnings)])


class FinishedShard(NamedTuple):
    images: np.ndarray
    labels: np.ndarray
    records: Arrays


def gathered(setup: Setup, shards: list[FinishedShard], nb_planned: int, require: list[Requirement]) -> Assessment:
    plan = setup.plan

    def column(name: str, axis: int = 0) -> np.ndarray:
        parts = [shard.records[name] for shard in shards if name in shard.records]
        return np.concatenate(parts, axis) if parts else np.zeros((1,) * axis + (0,))

    images, labels = (
        np.array([v for s in shards for v in getattr(s, name)], np.int64) for name in ("images", "labels")
    )
    answers = column("clean_answers", 1)
    is_final = len(images) == nb_planned
    clean = (answers == labels).mean(0)
    examples = _examples(shards, setup.estimator)
    constant = [CONSTANT] * _is_constant(answers, labels, setup.traits, has_fallen=bool(examples))
    figures = {}
    for threat in plan.threat_models:
        held = column(f"{threat} held") / plan.draws
        void = constant + void_reasons({name: column(f"{threat} {name}") for name in ("fault", "fault_weight")})
        if "white_box" in setup.included(threat):
            void += _misled(column("misled"), held)
        share = verdict_share(held, is_final=is_final, void=bool(void))
        figures[threat] = ThreatFigure(share, held, column(f"{threat} attack"), column(f"{threat} spared"), void)
    clean_share = verdict_share(clean, is_final=is_final, void=bool(constant))
    shares = {CLEAN: (clean_share, constant), **{name: (each.share, each.void) for name, each in figures.items()}}
    checks = [
        Check(each, shares[each.figure][0], " ".join(shares[each.figure][1]) if shards else "No image was finished.")
        for each in require
    ]
    return Assessment(plan, setup.traits, nb_planned, images, labels, clean, clean_share, figures, checks, examples)


def commonest(answers: np.ndarray) -> np.ndarray:
    """Of each column of draws."""
    agreeing = (answers[:, None] == answers[None]).sum(1)
    return answers[agreeing.argmax(0), np.arange(answers.shape[1])]


def _is_constant(answers: np.ndarray, labels: np.ndarray, traits: Traits, has_fallen: bool) -> bool:
    usual = commonest(answers)
    if knows_one_class({"label": labels, "clean_correct": usual == labels}):
        # A poor model on a handful of images may get one class right by chance.
        return bool((usual == usual[usual == labels][0]).mean() > 0.8)
    # With images of one class, only noise and the attacks can show that the model has another answer.
    return len(labels) > 0 and not has_fallen and len({*usual.tolist(), *traits.probe_classes}) == 1


def _misled(misled: np.ndarray, held: np.ndarray) -> list[str]:
    if misled.sum() < max(_LEAST_MISLED, _MISLED_SHARE * len(misled)) or held.mean() < 0.01:
        return []
    return [
        f"Query attacks fooled the model on {misled.sum()} images on which the gradient attacks had failed. So the "
        "gradients mislead, and an attacker who gets around that may fool the model far more often."
    ]


def _examples(shards: list[FinishedShard], estimator: Classifier) -> list[Example]:
    found: list[Example] = []
    start = 0
    for shard in shards:
        rows, clean, attacked, answers = (
            shard.records[f"example {name}"] for name in ("rows", "clean", "attacked", "answers")
        )
        if len(rows):
            low, high = (clean.min(), clean.max()) if estimator.clip_values is None else estimator.clip_values
            shape = estimator.input_shape
            axis = 1 if getattr(estimator, "channels_first", shape[0] <= shape[-1]) else -1
            clean, attacked = (
                np.moveaxis((each - low) / np.maximum(high - low, 1e-12), axis, 1) for each in (clean, attacked)
            )
        found += map(Example, (start + rows).tolist(), clean, attacked, commonest(answers).tolist())
        start += len(shard.images)
    return found
