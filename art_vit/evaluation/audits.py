"""How much of a defence is left against attackers who know about it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from art.attacks import EvasionAttack

from art_vit.attacks import NES, BalancedSAGA, Square, TorchAttack, white_box
from art_vit.checks import check_choice, check_count, check_number
from art_vit.defences import AAA
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.ensemble import Ensemble
from art_vit.estimators.inputs import checked_images, class_indices, real_classes
from art_vit.estimators.surrogates import GradientAveraging
from art_vit.estimators.views import Answers, as_tensor_classifier
from art_vit.evaluation.intervals import paired_p_value
from art_vit.evaluation.results import Evaluation, radius_text
from art_vit.evaluation.sanity import masking_warnings, model_warnings
from art_vit.evaluation.verdicts import EvaluationWarning, evaluate, judge, record_warnings, void_warnings
from art_vit.progress import progress
from art_vit.randomness import derive_seed

THREAT_MODELS = {
    "queries": "sees the scores of the images that it sends, and nothing else",
    "public_weights": "has the undefended weights, and sends no query",
    "white_box": "has the defended model, and averages its gradients",
}
PLAIN_SQUARE = "Square"
# Far enough past the boundary that no draw of a defence undoes it.
_PUSH_ON = 10.0


@dataclass
class ThreatModel:
    """`selection` and `attacks` judge the same examples on separate draws. The first chooses, and the second scores."""

    selection: dict[str, np.ndarray]
    attacks: dict[str, Evaluation]

    @property
    def strongest(self) -> str:
        """The one attack that does best over all images."""
        return min(self.selection, key=lambda name: self.selection[name].sum())

    @property
    def worst_case(self) -> Evaluation:
        """For each image, the attack that does best on it. Its `queries` are those of all attacks together."""
        names = sorted(self.selection, key=lambda name: self.selection[name].sum())
        choice, results = np.argmin([self.selection[name] for name in names], axis=0), [self.attacks[n] for n in names]
        images = np.arange(len(choice))
        columns = ("label", "clean_correct", "held", "distance", "valid")
        records = {
            column: np.stack([result.records[column] for result in results])[choice, images] for column in columns
        }
        records["attack"] = np.array(names)[choice]
        if all("queries" in result.records for result in results):
            records["queries"] = np.sum([result.records["queries"] for result in results], axis=0)
        examples = [result.x_adv for result in results if result.x_adv is not None]
        x_adv = np.array([examples[attack][image] for image, attack in enumerate(choice)]) if examples else None
        # One attack that passed its checks is enough, since the others can only lower the figure.
        void = results[0].void if all(result.void for result in results) else []
        return replace(results[0], records=records, x_adv=x_adv, warnings=[], void=void)


@dataclass
class Audit:
    threat_models: dict[str, ThreatModel]
    max_queries: int
    warnings: list[str]

    def __getitem__(self, threat_model: str) -> ThreatModel:
        return self.threat_models[threat_model]

    def __str__(self) -> str:
        lines = []
        for name, threat in self.threat_models.items():
            worst = threat.worst_case
            lines += ["", f"{name}: the attacker {THREAT_MODELS[name]}"]
            for attack, result in {**threat.attacks, "Worst case per image": worst}.items():
                lines.append(f"  {attack:42} {result.shares['robust_accuracy']}")
            lines.append(f"  {f'The same, sent {worst.draws} times':42} {worst.under_persistence(worst.draws)}")
            if PLAIN_SQUARE in threat.attacks and threat.strongest != PLAIN_SQUARE:
                p = paired_p_value(threat.attacks[threat.strongest].held, threat.attacks[PLAIN_SQUARE].held)
                lines.append(f"  Strongest: {threat.strongest}. Paired with plain Square, p = {p:.2g}.")
        heading = (
            f"Robust accuracy of all {len(worst.held)} images on fresh draws, {radius_text(worst.eps, worst.norm)} "
            f"and {self.max_queries} queries an attack. Clean accuracy: {worst.shares['clean_accuracy']}."
        )
        return "\n".join([heading, *lines, "", *(f"Warning: {text}" for text in self.warnings)]).rstrip()


def audit(
    estimator: Any,
    x: np.ndarray,
    y: np.ndarray,
    *,
    eps: float,
    max_queries: int = 2000,
    threat_models: Sequence[str] = tuple(THREAT_MODELS),
    undefended: Any = None,
    max_iter: int = 20,
    nb_gradients: int = 20,
    draws: int = 10,
    batch_size: int = 64,
    seed: int | None = None,
    verbose: bool = True,
) -> Audit:
    """Run defence-aware attackers inside an L∞ radius, and report each threat model apart.

    :param max_queries: The budget of each query attack, for each image.
    :param undefended: What the attacker with the public weights has. By default the estimator without our defences.
    :param max_iter: The steps of each gradient attack.
    :param nb_gradients: The gradients that the white-box attacker averages in each step.
    """
    x = checked_images(estimator, x)
    labels = class_indices(y, real_classes(estimator), len(x))
    check_number("eps", eps, above=True)
    check_count("nb_gradients", nb_gradients)
    if not len(x) or not threat_models:
        raise ValueError("An audit needs at least one image and one threat model.")
    quiet: dict[str, Any] = {"batch_size": batch_size, "verbose": False}
    attackers: dict[str, dict[str, EvasionAttack]] = {}
    for name in threat_models:
        check_choice("threat_models", name, THREAT_MODELS)
        if name == "queries":
            attackers[name] = _query_attackers(estimator, eps=eps, max_queries=max_queries, **quiet)
        elif name == "public_weights":
            public = without_defences(estimator) if undefended is None else undefended
            attackers[name] = _gradient_attackers(public, eps, max_iter, nb_gradients, quiet)
        else:
            attackers[name] = _gradient_attackers(estimator, eps, max_iter, nb_gradients, quiet)
            for loss in ("ce", "dlr")[: 1 + (real_classes(estimator) >= 3)]:
                averaged = 1 if Answers(estimator).is_deterministic else nb_gradients
                options: dict[str, Any] = {"eps": eps, "steps": max_iter, "loss": loss, "eot_iter": averaged, **quiet}
                attackers[name][f"APGD-{loss.upper()}"] = TorchAttack(estimator, "APGD", **options)
    found = model_warnings(estimator, x)
    threats = {name: ThreatModel({}, {}) for name in attackers}
    runs = [(threat, name, attack) for threat, attacks in attackers.items() for name, attack in attacks.items()]
    for threat, name, attack in progress(runs, "Audit", unit="attack", verbose=verbose):
        settings: dict[str, Any] = {"eps": eps, "draws": draws, "batch_size": batch_size}
        with warnings.catch_warnings(action="ignore", category=EvaluationWarning):
            result = evaluate(estimator, attack, x, labels, seed=derive_seed(seed, threat, name), **settings)
        assert result.x_adv is not None
        second_look = judge(
            estimator, x, result.x_adv, labels, seed=derive_seed(seed, threat, name, "choice"), **settings
        )
        threats[threat].attacks[name], threats[threat].selection[name] = result, second_look.records["held"]
    if "queries" in threats and "white_box" in threats:
        found += masking_warnings(threats["queries"].worst_case, threats["white_box"].worst_case)
    for threat_model in threats.values():
        found += void_warnings(threat_model.worst_case.void)
        found += record_warnings(threat_model.worst_case, real_classes(estimator), eps)
    return Audit(threats, max_queries, list(dict.fromkeys(found)))


def without_defences(estimator: Any) -> Any:
    """The same weights, and under an ensemble's rule the same members, with our defences off."""
    view = as_tensor_classifier(estimator)
    if isinstance(view, Ensemble):
        return Ensemble([without_defences(member) for member in view.members], view.rule, input_shape=view.input_shape)
    if not isinstance(view, VisionClassifier):
        raise ValueError(f"The defences of {type(view).__name__} cannot be taken off. Pass `undefended`.")
    return view.with_defences(None)


def _query_attackers(estimator: Any, **common: Any) -> dict[str, EvasionAttack]:
    eps, side = common["eps"], sorted(estimator.input_shape)[1]
    parts = estimator.members if isinstance(estimator, Ensemble) else [estimator]
    periods = [step.period for part in parts for step in part.postprocessing_defences or [] if isinstance(step, AAA)]
    aware = {**common, "margin": _PUSH_ON, "aaa_period": periods[0] if periods else None}
    probing = partial(NES, estimator, nb_samples=max(2, common["max_queries"] // 20), **aware)
    return {
        PLAIN_SQUARE: Square(estimator, **common),
        "Square, re-reading and pushing on": Square(estimator, reread=True, **aware),
        "Square, averaging 4 and pushing on": Square(estimator, repeats=min(4, common["max_queries"]), **aware),
        "NES, probes of ε on a fine grid": probing(sigma=eps, tile=max(1, side // 32)),
        "NES, probes of ε on a coarse grid": probing(sigma=eps, tile=max(1, side // 16)),
        "NES, probes of 3ε on a coarse grid": probing(sigma=3 * eps, tile=max(1, side // 16)),
    }


def _gradient_attackers(
    estimator: Any, eps: float, steps: int, nb_gradients: int, common: dict[str, Any]
) -> dict[str, EvasionAttack]:
    averaged = estimator if Answers(estimator).is_deterministic else GradientAveraging(estimator, nb_gradients)
    return {
        "PGD": white_box("PGD", averaged, eps, max_iter=steps, **common),
        "BalancedSAGA": BalancedSAGA(estimator, eps, steps, nb_draws=nb_gradients, **common),
    }
