"""What the checks can find on an image, and when that makes a figure void."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import stats

from art_vit.plurals import counted

UNCHECKED = ""
SOUND = "sound"
FAULT_COLUMNS = ("fault", "fault_weight")
NB_CHECKED = 16
# The share of all images by which a fault may overstate a figure before it counts.
_TOLERANCE = 0.01
_BY_CHANCE = 0.02
# The share of the draws that an attack must win on one image, to show more than luck.
_CLEAR_GAIN = 0.4
# Of all images. A few that fall to queries alone may be a gradient attack's bad luck, even on a healthy model.
_MISLED_SHARE = 0.03
_LEAST_MISLED = 3
# A poor model on a handful of images may get one class right by chance, but does not give it to so many.
_NEARLY_ALL = 0.8
CONSTANT = (
    "The model gives one class to every image, as a constant model does, so no attack has anything to break. Check "
    "its weights, the labels and the normalisation, and use images of several classes."
)
UNAWARE = (
    "The model is random, and the attack makes no allowance for that, so an attacker who does may fool it far more "
    'often. Take the worst case from `assess`, or add "audit" to the attacks of a study.'
)
_WITHOUT_GRADIENTS = (
    "Wrap the model in `BPDA`, which stands in for the missing gradient, or run Square or RayS, which need no "
    "gradient. With a sticker, run PatchRS or LabelPatch."
)
_SCALE_FREE = "Run BalancedSAGA if the scores are large. If they are small, run ARC, or APGD with the DLR loss."


class _Kind(NamedTuple):
    """A `certain` fault voids a figure wherever it is found. The others are measurements, so one alone may be noise.

    :param usual_share: Of all images, on which healthy models show it too. It counts only on clearly more.
    """

    message: str
    certain: bool = False
    usual_share: float = 0.0

    def voids(self, count: int, overstated: float, nb_images: int) -> bool:
        if self.usual_share:
            return stats.binom.sf(round(overstated) - 1, nb_images, self.usual_share) < _BY_CHANCE
        return self.certain or overstated / nb_images > (_TOLERANCE if count > 1 else 20 * _TOLERANCE)


_KINDS = {
    "zero gradient": _Kind(
        "The gradient is exactly zero on {found}, so the attack had nothing to follow. This happens when a model "
        f"rounds or detaches its input, or when its softmax saturates. {_WITHOUT_GRADIENTS}",
        certain=True,
    ),
    "non-finite gradient": _Kind(f"The gradient is NaN or infinite on {{found}}. {_WITHOUT_GRADIENTS}", certain=True),
    "weak stand-in": _Kind(
        "The gradient that BPDA puts in place of the model's own is the weaker of the two. A short attack with the "
        "model's own gradient fooled it on {found}. Run the attack without BPDA.",
        usual_share=0.04,
    ),
    "misleading gradient": _Kind(
        "The gradient does not match how the model's scores really change on {found}, so it misled the attack. "
        f"{_WITHOUT_GRADIENTS}"
    ),
    "noisy gradient": _Kind(
        "The gradient changes from draw to draw on {found}, because the model is random, and the attack does not "
        "average it. Wrap the model in `GradientAveraging`, or in a study set the attack's `nb_gradients`."
    ),
    "flat loss": _Kind(
        "The attack's loss cannot follow this model, whose scores are very large, very small or probabilities. A short "
        "attack on the margin between the logits fooled the model on {found}. " + _SCALE_FREE
    ),
    "squashed scores": _Kind(
        "The scores are squashed, as by a last sigmoid or tanh, and that misleads the attack. A short attack on the "
        "scores before that layer fooled the model on {found}. Attack the model without that layer, or run RayS."
    ),
    "blunt loss": _Kind(
        "The attack's loss follows this model poorly, since the scores are too small or too large for it. A short "
        "attack on the margin between the logits fooled the model on {found}. " + _SCALE_FREE,
        usual_share=0.04,
    ),
    "flat scores": _Kind(
        "The scores that the attack reads do not change on {found}, so the attack had nothing to follow. This happens "
        "when a model gives only labels, rounded scores, or its top classes without the target. Run RayS or "
        "LabelRegression, which need only labels. With a sticker, run LabelPatch.",
        certain=True,
    ),
    "rejected": _Kind(
        "The attack stops once the model rejects the image, as a consensus ensemble or smoothing may, which "
        "happened on {found}. That counts as a failed attack. Run Race, or BalancedSAGA on an ensemble, which push on "
        "to one wrong class."
    ),
    "no example": _Kind(
        "The attack returned NaN or infinity on {found}. Check the model's gradients and the attack's settings, or "
        "run Square. With a sticker, run PatchRS.",
        certain=True,
    ),
}


@dataclass
class Sample:
    """The images to check, by their rows. Each stands for `weights` of the images on which the attack failed."""

    rows: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, held: np.ndarray) -> Self:
        """Spread evenly over the images, in proportion to what each adds to the figure, which is `held`."""
        rows = np.flatnonzero(held)
        if len(rows) <= NB_CHECKED:
            return cls(rows, held[rows].astype(float))
        # At random, since even steps could fall in step with the classes. The same images every time.
        rows = np.sort(np.random.default_rng(0).choice(len(held), NB_CHECKED, replace=False, p=held / held.sum()))
        return cls(rows, np.full(NB_CHECKED, held.sum() / NB_CHECKED))


def fault_columns(nb_images: int) -> dict[str, np.ndarray]:
    """What each image's check found, and by how many images that finding may overstate the figure."""
    return {"fault": np.full(nb_images, UNCHECKED, object), "fault_weight": np.zeros(nb_images)}


def void_reasons(records: dict[str, np.ndarray]) -> list[str]:
    """From the records alone, so that a study's shards add up to the verdict on all of them."""
    reasons = [CONSTANT] if is_constant(records) else []
    faults = records.get("fault", np.zeros(0, object))
    for name, kind in _KINDS.items():
        count = int((faults == name).sum())
        if count and kind.voids(count, records["fault_weight"][faults == name].sum(), len(faults)):
            reasons.append(
                kind.message.format(found=f"{count} of {counted(int((faults != UNCHECKED).sum()), 'checked image')}")
            )
    return reasons + masking_reasons(records)


def is_clear_gain(nb_draws_won: np.ndarray, draws: int) -> np.ndarray:
    return nb_draws_won >= _CLEAR_GAIN * draws


def masking_reasons(records: dict[str, np.ndarray]) -> list[str]:
    """The one test for masked gradients. `misled` marks the images on which queries clearly beat the gradients."""
    if "misled" not in records or not records["held"].any():
        return []
    count = int(records["misled"].sum())
    if count < max(_LEAST_MISLED, _MISLED_SHARE * len(records["misled"])):
        return []
    return [
        f"Attacks that follow no gradient fooled the model on {count} images on which the gradient attacks failed. The "
        "gradients mislead, and an attacker who gets around that may fool the model far more often."
    ]


def is_constant(records: dict[str, np.ndarray]) -> bool:
    """From `answer`, the usual class of each clean image, where that is known, and else from the right answers."""
    if "label" not in records or not len(records["label"]):
        return False
    if "answer" not in records:
        return knows_one_class(records)
    usual = records["answer"]
    is_right = usual == records["label"]
    if knows_one_class({"label": records["label"], "clean_correct": is_right}):
        return bool((usual == usual[is_right][0]).mean() > _NEARLY_ALL)
    # With images of one class, only noise and the attacks can show that the model has another answer.
    return len(set(usual.tolist())) == 1 and not records["has_other_answer"].any()


def knows_one_class(records: dict[str, np.ndarray]) -> bool:
    """Whether all images of one class are right, and at least five others, which are all the others, are wrong."""
    labels = records["label"]
    right = records["clean_correct"] > 0
    return bool(right.any() and (~right).sum() >= 5 and (right == (labels == labels[right][0])).all())
