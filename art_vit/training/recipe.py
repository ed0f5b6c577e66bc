"""The recipe: the user's settings, with every gap filled from the model and the data."""

import math
from dataclasses import dataclass, replace

from torch import nn

from art_vit.estimators.classifier import VisionClassifier
from art_vit.training.settings import Settings

_PLAIN_BATCH_SIZE = 64
_PLAIN_LEARNING_RATE = 1e-4
_BATCH_SIZE = 32
_LEARNING_RATE = 3e-4
# A random start tells TRADES and FARE nothing of the direction, so their attacks need more steps.
_ATTACK_STEPS = {"fast": 2, "trades": 3, "fare": 3}
_TRADES_WEIGHT = 6.0
_RADIUS_WARM_UP = 0.5
_GIVING_UP = 0.7
_EPOCHS_OF_ONE_IMAGE = 400
_MOST_EPOCHS = 30
# With fewer epochs, no image is seen often enough to be learnt by heart.
_EPOCHS_TO_SHIFT = 6
_SHIFTS_IN_A_SIDE = 8
# On smaller images a shift of one pixel already hides much.
_LEAST_SIDE_TO_SHIFT = 16
_STOCK_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss, nn.BCEWithLogitsLoss)


@dataclass(frozen=True)
class Recipe:
    """A checkpoint stores these fields, so a new one needs a default that leaves earlier recipes as they were.

    :param shift: The most pixels by which an image is moved.
    :param method: None for plain fine-tuning.
    :param radius_warm_up: The share of the steps over which the radius grows from zero.
    :param giving_up: The q of the generalised cross-entropy. With 0, the loss is the classifier's own.
    :param giving_up_steps: The fewest steps over which q grows from zero.
    :param even_classes: Show each class equally often.
    """

    nb_epochs: int
    batch_size: int
    learning_rate: float
    shift: int = 0
    mirror: bool = False
    optimizer: str = "adamw"
    method: str | None = None
    attack_steps: int = 0
    trades_weight: float = 0.0
    radius_warm_up: float = 0.0
    giving_up: float = 0.0
    giving_up_steps: int = 1
    even_classes: bool = False


def recipe_for(
    classifier: VisionClassifier, settings: Settings, method: str | None, nb_images: int, nb_weights: int
) -> Recipe:
    """`nb_images` and `nb_weights` count those that train."""
    side = shorter_side(classifier)
    plain = Recipe(
        settings.nb_epochs or 1,
        settings.batch_size or _PLAIN_BATCH_SIZE,
        settings.learning_rate or _PLAIN_LEARNING_RATE,
        shift=usual_shift(classifier) if settings.augment else 0,
        mirror=bool(settings.augment),
    )
    if method is None:
        return plain
    nb_epochs = settings.nb_epochs or min(_MOST_EPOCHS, math.ceil(_EPOCHS_OF_ONE_IMAGE / math.sqrt(nb_images)))
    needs_shift = settings.augment is None and nb_epochs >= _EPOCHS_TO_SHIFT and side >= _LEAST_SIDE_TO_SHIFT
    loss = classifier.loss
    # torch's losses keep their class weights as buffers.
    weighs_classes = isinstance(loss, nn.Module) and bool(list(loss.buffers()))
    is_usual_loss = type(loss) in _STOCK_LOSSES and not weighs_classes and not getattr(loss, "label_smoothing", 0)
    return replace(
        plain,
        nb_epochs=nb_epochs,
        batch_size=settings.batch_size or _BATCH_SIZE,
        learning_rate=settings.learning_rate or _learning_rate(nb_weights),
        shift=usual_shift(classifier) if needs_shift else plain.shift,
        method=method,
        attack_steps=settings.attack_steps or _ATTACK_STEPS[method],
        trades_weight=settings.trades_weight or _TRADES_WEIGHT,
        radius_warm_up=_RADIUS_WARM_UP,
        giving_up=_GIVING_UP if is_usual_loss else 0.0,
        even_classes=method != "fare" and not weighs_classes,
    )


def shorter_side(classifier: VisionClassifier) -> int:
    shape = classifier.input_shape
    return int(min(shape[1:] if classifier.channels_first else shape[:2]))


def usual_shift(classifier: VisionClassifier) -> int:
    return shorter_side(classifier) // _SHIFTS_IN_A_SIDE


def _learning_rate(nb_weights: int) -> float:
    return _LEARNING_RATE * min(30, (5e6 / nb_weights) ** 0.5)
