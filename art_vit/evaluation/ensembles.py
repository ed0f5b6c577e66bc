"""Attacks on an ensemble, compared at equal gradient cost (Mahmood et al., figure 2)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack

from art_vit.attacks import ARC, SAGA, AutoSAGA, BalancedSAGA, white_box
from art_vit.checks import check_count
from art_vit.errors import UserError
from art_vit.estimators.consistency import watching
from art_vit.estimators.ensemble import Ensemble, at_size, tally
from art_vit.estimators.inputs import REJECTED, checked_images, class_indices, real_classes, to_tensor
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import top_classes
from art_vit.estimators.surrogates import GradientAveraging
from art_vit.estimators.views import Answers
from art_vit.evaluation import cautions
from art_vit.evaluation.attack_checks import check_attack
from art_vit.evaluation.faults import fault_columns, void_reasons
from art_vit.evaluation.intervals import Share, share
from art_vit.evaluation.judging import Judge
from art_vit.evaluation.verdicts import craft
from art_vit.progress import progress
from art_vit.randomness import seeded
from art_vit.threats.constraint import Constraint
from art_vit.threats.goal import Goal


@dataclass
class EnsembleOutcome:
    """For each image, the share of draws on which the attack succeeds: on each member (M, N), on all, under each rule.

    Random selection is not sampled: its expectation is the mean over the members.

    :param faults: What the checks of the attack found on each image.
    """

    members: np.ndarray
    all_members: np.ndarray
    majority: np.ndarray
    consensus: np.ndarray
    faults: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    @property
    def void(self) -> list[str]:
        """Why the attack's failures say nothing of the ensemble. Empty where no check failed."""
        return void_reasons(self.faults)

    @property
    def random(self) -> np.ndarray:
        return self.members.mean(0)

    @property
    def shares(self) -> dict[str, Share]:
        each = {f"member {index}": values for index, values in enumerate(self.members)}
        rules = {"all": self.all_members, "random": self.random, "majority": self.majority, "consensus": self.consensus}
        return {name: share(values, void=bool(self.void)) for name, values in {**each, **rules}.items()}


def ensemble_outcome(
    ensemble: Ensemble, x_adv: np.ndarray, y: np.ndarray, *, draws: int = 10, batch_size: int = 64
) -> EnsembleOutcome:
    """Judge examples in float32 under all three rules at once, whichever is the ensemble's own.

    Without the clean images, it takes the examples as they are. `compare_ensemble_attacks` also checks them.
    """
    x_adv = checked_images(ensemble, x_adv)
    answers = _member_and_rule_labels(ensemble, x_adv, draws, batch_size)
    return _outcome(Goal.of(ensemble, len(x_adv), y).held(answers, np.array(True), np.array(True)))


@torch.no_grad()
def _member_and_rule_labels(ensemble: Ensemble, x: np.ndarray, draws: int, batch_size: int) -> np.ndarray:
    """(M + 2, draws, N): each member's answers, then those of their majority and of their consensus."""
    check_count("draws", draws)
    M = len(ensemble.members)
    passes = 1 if all(Answers(member).is_deterministic for member in ensemble.members) else draws
    labels = np.zeros((M + 2, passes, len(x)), np.int64)
    with full_precision():
        for start in range(0, len(x), batch_size):
            images = to_tensor(x[start : start + batch_size], ensemble.device)
            for draw in range(passes):
                logits = torch.stack([ensemble.model.member_logits(index, images) for index in range(M)])
                scores = [*logits, tally(logits, "majority"), tally(logits, "consensus")]
                labels[:, draw, start : start + batch_size] = (
                    torch.stack([top_classes(s) for s in scores]).cpu().numpy()
                )
    return np.where(labels == real_classes(ensemble), REJECTED, labels)


def _outcome(held: np.ndarray) -> EnsembleOutcome:
    members = ~held[:-2]
    majority, consensus = (~held[-2:]).mean(1)
    return EnsembleOutcome(members.mean(1), members.all(0).mean(0), majority, consensus)


@watching()
def judged_outcomes(
    ensemble: Ensemble,
    attacks: Mapping[str, EvasionAttack | None],
    x: np.ndarray,
    y: np.ndarray,
    *,
    eps: float,
    draws: int,
    batch_size: int,
    seed: int | None,
    verbose: bool = False,
) -> dict[str, EnsembleOutcome]:
    """Run, judge and check each attack. None stands for no attack."""
    draw_labels = partial(_member_and_rule_labels, ensemble, draws=draws, batch_size=batch_size)
    with seeded(seed, "clean"):
        judge = Judge(draw_labels, x, Goal.of(ensemble, len(x), y), Constraint.of(ensemble, eps))
    outcomes = {}
    for name, attack in progress(attacks.items(), "Ensemble attacks", verbose=verbose):
        with seeded(seed, name):
            x_adv = x if attack is None else craft(attack, judge, batch_size)
            outcome = outcomes[name] = _outcome(judge.verdict(x_adv).held)
        outcome.faults = fault_columns(len(x))
        if attack is not None:
            outcome.faults = check_attack(attack, judge, x_adv, 1 - outcome.all_members, batch_size)
    return outcomes


def search_saga_weights(ensemble: Ensemble, x: np.ndarray, y: np.ndarray, **settings: Any) -> list[float]:
    """The weights at which `SAGA(ensemble, **settings)` fools all members most often. Pass held-out images.

    Each member's weight in turn tries the powers of 10 from 0.0001 to 10,000, and then a factor of 3 either way.
    """
    scores: dict[tuple[float, ...], tuple[float, float]] = {}

    def normalised(exponents: np.ndarray) -> list[float]:
        return (10**exponents / (10**exponents).sum()).tolist()

    def score(exponents: np.ndarray) -> tuple[float, float]:
        key = tuple(exponents - exponents[0])
        if key not in scores:
            attack = SAGA(ensemble, **{"verbose": False, **settings}, weights=normalised(exponents))
            outcome = ensemble_outcome(ensemble, attack.generate(x, y), y)
            scores[key] = outcome.all_members.mean(), outcome.random.mean()
        return scores[key]

    best = np.zeros(len(ensemble.members))
    for exponents in ([0, -1, 1, -2, 2, -3, 3, -4, 4], [0, -0.5, 0.5]):
        # Only ratios matter, so the first member's weight stays.
        for axis in np.eye(len(best))[1:]:
            best = max((best + exponent * axis for exponent in exponents), key=score)
    return normalised(best)


def ensemble_attacks(
    ensemble: Ensemble,
    eps: float,
    *,
    nb_gradients: int = 10,
    nb_draws: int = 1,
    weights: Sequence[float] | None = None,
    batch_size: int = 32,
) -> dict[str, EvasionAttack]:
    """Each attack with `nb_gradients` for each member and image. One that attacks a single member spends all on it.

    :param nb_draws: The draws of a random member that each of those gradients averages, at that many times the cost.
    :param weights: SAGA's, as from `search_saga_weights`.
    """
    check_count("nb_gradients", nb_gradients, 2)
    quiet: dict[str, Any] = {"batch_size": batch_size, "verbose": False}
    attacks = {}
    total = nb_gradients * len(ensemble.members)
    for index, member in enumerate(ensemble.members):
        averaged = member if Answers(member).is_deterministic else GradientAveraging(member, nb_draws)
        for name in ("MIM", "PGD"):
            single = at_size(averaged, ensemble.input_shape)
            attacks[f"Single {name} on member {index}"] = white_box(name, single, eps, max_iter=total, **quiet)
    quiet["nb_draws"] = nb_draws
    return {
        **attacks,
        "Basic": SAGA(ensemble, eps, nb_gradients, attention=None, **quiet),
        "SAGA": SAGA(ensemble, eps, nb_gradients, weights=weights, **quiet),
        "BalancedSAGA": BalancedSAGA(ensemble, eps, nb_gradients, **quiet),
        "Auto-SAGA": AutoSAGA(ensemble, eps, nb_gradients // 2, decay=0.5, **quiet),
        "ARC": ARC(ensemble, eps, nb_gradients // 2, nb_rivals=2, **quiet),
    }


def compare_ensemble_attacks(
    ensemble: Ensemble,
    x: np.ndarray,
    y: np.ndarray,
    *,
    eps: float,
    held_out: tuple[np.ndarray, np.ndarray] | None = None,
    nb_gradients: int = 10,
    nb_draws: int = 1,
    draws: int = 10,
    batch_size: int = 32,
    seed: int | None = None,
    verbose: bool = True,
) -> dict[str, EnsembleOutcome]:
    """Run all of `ensemble_attacks`. Shares are of all of `x`; as in the paper, pass images that all members get right.

    :param held_out: Other images and labels, on which SAGA's weights are searched. Without them the weights are equal.
    """
    x = checked_images(ensemble, x)
    labels = class_indices(y, real_classes(ensemble), len(x))
    if not len(x):
        raise UserError("There are no images to compare the attacks on.")
    constraint = Constraint.of(ensemble, eps)
    constraint.check_units(x)
    cautions.warn(cautions.of_radius(constraint))
    common: dict[str, Any] = {"nb_draws": nb_draws, "batch_size": batch_size}
    with seeded(seed, "weights"):
        weights = held_out and search_saga_weights(ensemble, *held_out, eps=eps, max_iter=nb_gradients, **common)
    attacks = ensemble_attacks(ensemble, eps, nb_gradients=nb_gradients, weights=weights or None, **common)
    judging: dict[str, Any] = {"eps": eps, "draws": draws, "batch_size": batch_size, "seed": seed, "verbose": verbose}
    outcomes = judged_outcomes(ensemble, attacks, x, labels, **judging)
    for name, outcome in outcomes.items():
        if outcome.void:
            cautions.warn([f"The figures of {name} are void. {' '.join(outcome.void)}"])
    return outcomes
