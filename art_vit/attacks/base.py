"""What all our attacks share."""

from typing import Any

import numpy as np
from art.attacks import EvasionAttack

from art_vit.estimators.inputs import REJECTED, class_indices, real_classes
from art_vit.estimators.views import Answers
from art_vit.randomness import derive_seed


def given_labels(attack: EvasionAttack, y: Any, nb_images: int) -> np.ndarray | None:
    if y is None and attack.targeted:
        raise ValueError("A targeted attack needs the target classes as `y`.")
    return None if y is None else class_indices(y, real_classes(attack.estimator), nb_images)


def given_or_predicted_labels(attack: EvasionAttack, x: np.ndarray, y: Any) -> np.ndarray:
    labels = given_labels(attack, y, len(x))
    if labels is None:
        labels = Answers(attack.estimator).labels(x, attack.batch_size)
        if (labels == REJECTED).any():
            raise ValueError("The ensemble rejects some of the clean images, so their labels are unknown. Pass `y`.")
    return labels


def attack_seed(attack: EvasionAttack) -> int:
    """With no seed of its own, an attack follows NumPy's global generator, as ART's attacks do."""
    seed = int(np.random.randint(2**31)) if attack.seed is None else attack.seed
    return derive_seed(seed, "attack", type(attack).__name__)


def refuse_unknown(attack: EvasionAttack, options: dict[str, Any], known: tuple[str, ...] = ()) -> None:
    unknown = [name for name, value in options.items() if name not in known and value is not None]
    if unknown:
        raise ValueError(f"{type(attack).__name__}.generate does not take `{unknown[0]}`.")
