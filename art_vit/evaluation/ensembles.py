"""Attacks on an ensemble, compared at equal gradient cost (Mahmood et al., figure 2)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack

from art_vit.attacks import ARC, SAGA, AutoSAGA, BalancedSAGA, white_box
from art_vit.checks import check_count
from art_vit.estimators.ensemble import Ensemble, at_size, tally
from art_vit.estimators.inputs import checked_images, class_indices, real_classes, to_tensor
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import goal_reached
from art_vit.estimators.surrogates import GradientAveraging
from art_vit.estimators.views import Answers
from art_vit.evaluation.intervals import Share, share
from art_vit.progress import progress
from art_vit.randomness import seeded


@dataclass
class EnsembleOutcome:
    """For each image, the share of draws on which the attack succeeds: on each member (M, N), on all, under each rule.

    Random selection is not sampled: its expectation is the mean over the members.
    """

    members: np.ndarray
    all_members: np.ndarray
    majority: np.ndarray
    consensus: np.ndarray

    @property
    def random(self) -> np.ndarray:
        return self.members.mean(0)

    @property
    def shares(self) -> dict[str, Share]:
        each = {f"member {index}": values for index, values in enumerate(self.members)}
        rules = {"all": self.all_members, "random": self.random, "majority": self.majority, "consensus": self.consensus}
        return {name: share(values) for name, values in {**each, **rules}.items()}


@torch.no_grad()
def ensemble_outcome(
    ensemble: Ensemble, x_adv: np.ndarray, y: np.ndarray, *, draws: int = 10, batch_size: int = 64
) -> EnsembleOutcome:
    """Judge examples in float32 under all three rules at once, whichever is the ensemble's own."""
    x_adv, K, M = checked_images(ensemble, x_adv), real_classes(ensemble), len(ensemble.members)
    labels = torch.from_numpy(class_indices(y, K, len(x_adv))).to(ensemble.device)
    check_count("draws", draws)
    passes = 1 if all(Answers(member).is_deterministic for member in ensemble.members) else draws
    successes = np.zeros((M + 3, len(x_adv)))
    with full_precision():
        for start in range(0, len(x_adv), batch_size):
            batch = slice(start, start + batch_size)
            images = to_tensor(x_adv[batch], ensemble.device)
            for _ in range(passes):
                logits = torch.stack([ensemble.model.member_logits(index, images) for index in range(M)])
                each = logits.argmax(2) != labels[batch]
                rules = [
                    goal_reached(tally(logits, r).argmax(1), labels[batch], False, K) for r in ("majority", "consensus")
                ]
                successes[:, batch] += torch.stack([*each, each.all(0), *rules]).numpy(force=True)
    return EnsembleOutcome(successes[:M] / passes, *(successes[M:] / passes))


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
    attacks, total = {}, nb_gradients * len(ensemble.members)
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
        raise ValueError("There are no images to compare the attacks on.")
    common: dict[str, Any] = {"nb_draws": nb_draws, "batch_size": batch_size}
    with seeded(seed, "weights"):
        weights = held_out and search_saga_weights(ensemble, *held_out, eps=eps, max_iter=nb_gradients, **common)
    attacks = ensemble_attacks(ensemble, eps, nb_gradients=nb_gradients, weights=weights or None, **common)
    outcomes, one_hot = {}, np.eye(real_classes(ensemble), dtype=np.float32)[labels]
    for name, attack in progress(attacks.items(), "Ensemble attacks", verbose=verbose):
        with seeded(seed, name):
            outcomes[name] = ensemble_outcome(
                ensemble, attack.generate(x, one_hot), labels, draws=draws, batch_size=batch_size
            )
    return outcomes
