"""How well adversarial examples carry from one model to another (Mahmood et al., equations 2 and 3, table 2)."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from art_vit.attacks import white_box
from art_vit.checks import check_choice, check_count, check_number
from art_vit.estimators.ensemble import at_size, check_compatible
from art_vit.estimators.inputs import checked_images, class_indices
from art_vit.evaluation.intervals import Share, share
from art_vit.evaluation.verdicts import drawn_labels
from art_vit.models.backbone import known_models
from art_vit.progress import progress
from art_vit.randomness import seeded


@dataclass
class Recommendation:
    """`transfer` is the mean over ordered pairs of members, and `clean_accuracy` that of random selection."""

    members: tuple[str, ...]
    transfer: float
    clean_accuracy: float


@dataclass
class Transfer:
    """Per-image outcomes, with images on the last axis. Models are grouped by family.

    :param correct: (model, image): the share of draws that are right on the clean image.
    :param counted: (source, target, image): whether both get the clean image right.
    :param fooled: (source, target, attack, image): the share of the target's draws that are wrong on the example.
    :param copied: The models whose diagonal is an independently trained copy. For the others it is white-box.
    """

    names: list[str]
    families: list[str]
    attacks: list[str]
    correct: np.ndarray
    counted: np.ndarray
    fooled: np.ndarray
    copied: list[str]

    def cell(self, source: str, target: str) -> tuple[Share, str]:
        """The best attack's success among the images that both get right, and that attack's name."""
        i, j = self.names.index(source), self.names.index(target)
        outcomes = self.fooled[i, j][:, self.counted[i, j]]
        best = int(outcomes.sum(1).argmax())
        return share(outcomes[best]), self.attacks[best]

    @property
    def matrix(self) -> np.ndarray:
        """Rows craft the examples, and columns are attacked. NaN where two models share no right answer."""
        return np.array([[self.cell(source, target)[0].value for target in self.names] for source in self.names])

    def by_family(self) -> dict[tuple[str, str], float]:
        """The mean transfer from one family to another. White-box cells do not count."""
        cells: dict[tuple[str, str], list[float]] = {}
        for (i, j), value in np.ndenumerate(self.matrix):
            if (i != j or self.names[i] in self.copied) and not np.isnan(value):
                cells.setdefault((self.families[i], self.families[j]), []).append(float(value))
        return {pair: float(np.mean(values)) for pair, values in cells.items()}

    def recommend_ensemble(
        self, size: int = 2, min_clean_accuracy: float = 0.0, clean_accuracy: Mapping[str, float] | None = None
    ) -> Recommendation:
        """The members that share the fewest adversarial examples, among those that are accurate enough.

        :param clean_accuracy: Each model's. By default that on these images, which must then not be chosen for it.
        """
        check_count("size", size, 2)
        check_number("min_clean_accuracy", min_clean_accuracy, 0, 1)
        matrix, accuracy = self.matrix, self.correct.mean(1)
        if clean_accuracy is not None:
            accuracy = np.array([clean_accuracy[name] for name in self.names])
        elif min_clean_accuracy and (self.correct > 0.5).all():
            raise ValueError("All models get all these images right, so they rank no accuracy. Pass `clean_accuracy`.")
        options = [
            Recommendation(
                tuple(self.names[i] for i in group),
                float(np.mean([matrix[pair] for pair in itertools.permutations(group, 2)])),
                float(accuracy[list(group)].mean()),
            )
            for group in itertools.combinations(range(len(self.names)), size)
        ]
        fit = [o for o in options if o.clean_accuracy >= min_clean_accuracy and not np.isnan(o.transfer)]
        if not fit:
            best = f" The best reaches {max(o.clean_accuracy for o in options):.1%}." if options else ""
            raise ValueError(
                f"No {size} of the {len(self.names)} models reach {min_clean_accuracy:.1%} together.{best}"
            )
        return min(fit, key=lambda option: (option.transfer, -option.clean_accuracy))


def transfer_matrix(
    models: Mapping[str, Any],
    x: np.ndarray,
    y: np.ndarray,
    *,
    eps: float | str,
    copies: Mapping[str, Any] | None = None,
    families: Mapping[str, str] | None = None,
    attacks: Sequence[str] = ("FGSM", "PGD", "MIM"),
    draws: int = 10,
    batch_size: int = 32,
    seed: int | None = None,
    verbose: bool = True,
) -> Transfer:
    """Craft each model's examples once, and try them on all. Each model resizes `x` inside its own gradient path.

    :param copies: Independently trained copies, by the name of their model, for the diagonal.
    :param families: The family of each model. By default, found from its architecture.
    """
    copies, families = copies or {}, families or {}
    if not isinstance(models, Mapping) or not models or not attacks:
        raise ValueError("`models` must map at least one name to a classifier, and `attacks` must not be empty.")
    for name in [*copies, *families]:
        check_choice("copies and families", name, models)
    for attack in attacks:
        check_choice("attacks", attack, ("FGSM", "PGD", "MIM", "APGD"))
    check_compatible([*models.values(), *copies.values()])
    family_of = {name: families.get(name) or _family(model) for name, model in models.items()}
    names = sorted(models, key=lambda name: list(family_of.values()).index(family_of[name]))
    sized = [at_size(models[name], np.shape(x)[1:]) for name in names]
    x = checked_images(sized[0], x)
    labels = class_indices(y, sized[0].nb_classes, len(x))

    def right(model: Any, images: np.ndarray, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        return (drawn_labels(model, images, draws, batch_size) == labels[chosen]).mean(0)

    with seeded(seed, "transfer"):
        correct = np.array([right(model, x) for model in sized])
        counted = (correct[:, None] > 0.5) & (correct > 0.5)
        fooled = np.zeros((len(names), len(names), len(attacks), len(x)))
        for i, name in enumerate(progress(names, "Transfer", unit="source", verbose=verbose)):
            targets, chosen = list(sized), np.flatnonzero(correct[i] > 0.5)
            if name in copies:
                targets[i] = at_size(copies[name], x.shape[1:])
                counted[i, i] &= right(targets[i], x) > 0.5
            for a, attack in enumerate(attacks if len(chosen) else []):
                crafter = white_box(attack, sized[i], eps, batch_size=batch_size, verbose=False)
                x_adv = crafter.generate(x[chosen], np.eye(sized[i].nb_classes, dtype=np.float32)[labels[chosen]])
                for j, target in enumerate(targets):
                    fooled[i, j, a, chosen] = 1 - right(target, x_adv, chosen)
    return Transfer(names, [family_of[name] for name in names], list(attacks), correct, counted, fooled, list(copies))


def _family(estimator: Any) -> str:
    found = known_models(getattr(estimator.model, "plain", estimator.model))
    return found[0][1].name.split()[-1] if len(found) == 1 else "other"
