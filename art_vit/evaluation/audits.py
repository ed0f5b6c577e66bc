"""How much of a defence is left against attackers who know about it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from art.estimators.classification import PyTorchClassifier

from art_vit.attacks.adapters.stock import declaration_of
from art_vit.attacks.transfer.transfer_attack import Surrogates
from art_vit.errors import UserError
from art_vit.estimators.inputs import checked_images, class_indices, real_classes
from art_vit.estimators.interface import Classifier
from art_vit.evaluation.attackers import ALL_THREAT_MODELS, DEFAULT_THREAT_MODELS, PLAIN_SQUARE, attackers_of
from art_vit.evaluation.attackers import without_defences as without_defences
from art_vit.evaluation.intervals import paired_p_value
from art_vit.evaluation.results import Evaluation, radius_text
from art_vit.evaluation.sanity import model_warnings
from art_vit.evaluation.verdicts import (
    EvaluationWarning,
    evaluate,
    judge,
    radius_warnings,
    record_warnings,
    void_warnings,
)
from art_vit.plurals import counted
from art_vit.progress import progress
from art_vit.randomness import derive_seed
from art_vit.threats.constraint import Constraint

THREAT_MODELS = {name: ALL_THREAT_MODELS[name] for name in DEFAULT_THREAT_MODELS}  # as released
_VERDICT_COLUMNS = ("label", "clean_correct", "held", "distance", "valid", "target", "target_hit")
# The attacks that take no account of a defence, which the strongest is compared with.
_UNAWARE = {PLAIN_SQUARE: "plain Square", "RayS": "RayS"}
# For each threat model, those whose attacks it allows too, and what it means if they do better.
_INCLUDED = {
    "queries": (("labels",), "The scores mislead the attacks"),
    "surrogate": (("labels", "queries"), "The surrogates or the scores mislead the attacks"),
    "white_box": (("labels", "queries", "surrogate"), "The gradients mislead the attacks"),
}


@dataclass
class ThreatModelResult:
    """`selection` and `attacks` judge the same examples on separate draws. The first chooses, and the second scores.

    :param selection: For each attack and image, the draws on which the attacker missed its goal.
    :param leave_radius: The attacks that ask about images outside the radius, though their examples keep to it.
    :param void: Why the worst case is too high, where an attacker who knows less has done better.
    """

    selection: dict[str, np.ndarray]
    attacks: dict[str, Evaluation]
    leave_radius: list[str] = field(default_factory=list)
    void: list[str] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"leave_radius": [], "void": [], **state})

    @property
    def strongest(self) -> str:
        """The one attack that does best over all images, of those that passed their checks if any did."""
        return min(self.selection, key=lambda name: (bool(self.attacks[name].void), self.selection[name].sum()))

    @property
    def worst_case(self) -> Evaluation:
        """For each image, the attack that does best on it. Its `queries` are those of all attacks together."""
        names = sorted(self.selection, key=lambda name: self.selection[name].sum())
        choice = np.argmin([self.selection[name] for name in names], axis=0)
        results = [self.attacks[n] for n in names]
        images = np.arange(len(choice))
        columns = [column for column in _VERDICT_COLUMNS if column in results[0].records]
        records = {
            column: np.stack([result.records[column] for result in results])[choice, images] for column in columns
        }
        records["attack"] = np.array(names)[choice]
        if queries := [result.records["queries"] for result in results if "queries" in result.records]:
            records["queries"] = np.sum(queries, axis=0)
        examples = [result.x_adv for result in results if result.x_adv is not None]
        x_adv = np.array([examples[attack][image] for image, attack in enumerate(choice)]) if examples else None
        # One attack that passed its checks is enough, since the others can only lower the figure.
        void = results[0].void if all(result.void for result in results) else []
        return replace(results[0], records=records, x_adv=x_adv, warnings=[], void=[*void, *self.void])

    def __str__(self) -> str:
        worst = self.worst_case
        is_targeted = "target_hit" in worst.records
        lines = []
        for name, result in {**self.attacks, "Worst case per image": worst}.items():
            hits = f" target hit: {result.shares['target_hit_rate']!s:20}" if is_targeted else ""
            note = " its probes leave the radius, but its examples do not" if name in self.leave_radius else ""
            lines.append(f"  {name:42} {result.shares['robust_accuracy']!s:20}{hits}{note}".rstrip())
        repeated = f"The same, sent {counted(worst.draws, 'time')}"
        lines.append(f"  {repeated:42} {worst.under_persistence(worst.draws)}")
        for name, spoken in _UNAWARE.items():
            if name in self.attacks and self.strongest != name:
                p = paired_p_value(_missed(self.attacks[self.strongest]), _missed(self.attacks[name]))
                lines.append(
                    f"  The strongest attack is {self.strongest}. A paired test against {spoken} gives p = {p:.2g}."
                )
        return "\n".join(lines)


ThreatModel = ThreatModelResult  # the released name


@dataclass
class Audit:
    threat_models: dict[str, ThreatModelResult]
    max_queries: int
    warnings: list[str]

    @classmethod
    def of(
        cls, threats: dict[str, ThreatModelResult], max_queries: int, nb_classes: int, notes: Sequence[str] = ()
    ) -> Self:
        """Set the threat models' results against each other, and gather the warnings, after the `notes`."""
        worst = {name: threat.worst_case for name, threat in threats.items()}
        threats = {name: replace(threat, void=_beaten(name, worst)) for name, threat in threats.items()}
        found = list(notes)
        for result in (threat.worst_case for threat in threats.values()):
            found += void_warnings(result.void) + record_warnings(result, nb_classes, result.eps)
        return cls(threats, max_queries, list(dict.fromkeys(found)))

    def __getitem__(self, threat_model: str) -> ThreatModelResult:
        return self.threat_models[threat_model]

    def __str__(self) -> str:
        worst = list(self.threat_models.values())[-1].worst_case
        heading = (
            f"Each figure is the robust accuracy on {counted(len(worst.held), 'image')} at the "
            f"{radius_text(worst.eps, worst.norm)}, judged on fresh draws. An attack may spend "
            f"{counted(self.max_queries, 'query')} on an image. Clean accuracy on the same images is "
            f"{worst.shares['clean_accuracy']}."
        )
        parts = [f"{name}: the attacker {ALL_THREAT_MODELS[name]}\n{each}" for name, each in self.threat_models.items()]
        return "\n\n".join([heading, *parts, "\n".join(f"Warning: {text}" for text in self.warnings)]).rstrip()


def audit(
    estimator: Classifier,
    x: np.ndarray,
    y: np.ndarray,
    *,
    eps: float,
    norm: float | str = np.inf,
    targets: np.ndarray | None = None,
    max_queries: int = 2000,
    threat_models: Sequence[str] = DEFAULT_THREAT_MODELS,
    surrogates: Surrogates = (),
    undefended: PyTorchClassifier | None = None,
    max_iter: int = 20,
    nb_gradients: int = 20,
    draws: int = 10,
    batch_size: int = 64,
    seed: int | None = None,
    verbose: bool = True,
) -> Audit:
    """Run defence-aware attackers inside an L∞ or L2 radius, and report each threat model apart.

    :param targets: The class that the attackers aim at for each image. `y` always holds the true labels.
    :param max_queries: The budget of each query attack, for each image.
    :param threat_models: Any of `"labels"`, `"queries"`, `"surrogate"`, `"public_weights"` and `"white_box"`.
    :param surrogates: The other models that the attacker has under `"surrogate"`, of any input size.
    :param undefended: What the attacker with the public weights has. By default the estimator without our defences.
    :param max_iter: The steps of each gradient attack.
    :param nb_gradients: The gradients that an attacker averages in each step, over draws or over altered copies.
    """
    x = checked_images(estimator, x)
    labels = class_indices(y, real_classes(estimator), len(x))
    if isinstance(threat_models, str):
        raise UserError(f"`threat_models` must be a list, such as [{threat_models!r}].")
    if not len(x) or not threat_models:
        raise UserError("An audit needs at least one image and one threat model.")
    if surrogates and "surrogate" not in threat_models:
        raise UserError("Only the threat model 'surrogate' uses `surrogates`. Add it to `threat_models`.")
    aims = None if targets is None else class_indices(targets, real_classes(estimator), len(x))
    common: dict[str, Any] = {"eps": eps, "norm": norm, "batch_size": batch_size}
    means: dict[str, Any] = {"max_queries": max_queries, "max_iter": max_iter, "nb_gradients": nb_gradients}
    means |= {"surrogates": surrogates, "undefended": undefended, "targeted": aims is not None}
    attackers = {name: attackers_of(name, estimator, **common, **means) for name in threat_models}

    notes = model_warnings(estimator, x) + radius_warnings(Constraint.of(estimator, eps, norm), x)
    threats = {name: ThreatModelResult({}, {}) for name in attackers}
    runs = [(threat, name, attack) for threat, attacks in attackers.items() for name, attack in attacks.items()]
    judging = {**common, "draws": draws, "targets": aims}
    for threat, name, attack in progress(runs, "Audit", unit="attack", verbose=verbose):
        with warnings.catch_warnings(action="ignore", category=EvaluationWarning):
            result = evaluate(estimator, attack, x, labels, seed=derive_seed(seed, threat, name), **judging)
        assert result.x_adv is not None
        again = judge(estimator, x, result.x_adv, labels, seed=derive_seed(seed, threat, name, "choice"), **judging)
        threats[threat].attacks[name] = result
        threats[threat].selection[name] = _missed(again)
        if declaration_of(attack).probes_leave_radius:
            threats[threat].leave_radius.append(name)
    return Audit.of(threats, max_queries, real_classes(estimator), notes)


def _beaten(name: str, worst_cases: dict[str, Evaluation]) -> list[str]:
    """Why a threat model's figure is too high, if an attacker who knows less does clearly better."""
    included, cause = _INCLUDED.get(name, ((), ""))
    own = _missed(worst_cases[name])
    for other in sorted(worst_cases.keys() & included, key=lambda other: (_missed(worst_cases[other]).sum(), other)):
        missed = _missed(worst_cases[other])
        draws = worst_cases[other].draws
        if missed.sum() < own.sum() and paired_p_value(missed, own) < 0.05:
            return [
                f"The attacker under the threat model {other!r} fails on {missed.mean() / draws:.1%} of the images. "
                f"The one under {name!r} knows more, and yet fails on {own.mean() / draws:.1%}. {cause}, so go by the "
                f"figure for {other!r}."
            ]
    return []


def _missed(result: Evaluation) -> np.ndarray:
    """For each image, the draws on which the attacker missed its goal."""
    return result.draws - result.records["target_hit"] if "target_hit" in result.records else result.records["held"]
