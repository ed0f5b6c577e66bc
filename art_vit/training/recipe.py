"""The recipe: the user's settings, with every gap filled from the model and the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.inputs import image_size
from art_vit.estimators.views import Answers
from art_vit.randomness import seeded
from art_vit.training.images import TrainingImages
from art_vit.training.settings import MASKS, Settings
from art_vit.training.stem import stem_of

_PLAIN_BATCH_SIZE = 64
_PLAIN_LEARNING_RATE = 1e-4
# A random start tells TRADES and FARE nothing of the direction, so their attacks need more steps.
_ATTACK_STEPS = {"fast": 2, "trades": 3, "fare": 3}
_TRADES_WEIGHT = 6.0
_MOST_GIVING_UP = 0.7
_RARITY_MARGIN = 0.8
_FAIRNESS = 1.0
_STEM_FILTER = 0.35
# A small model's epochs fall with the square root of the number of images.
_EPOCHS_OF_ONE_IMAGE = 400
_MOST_EPOCHS = 30
# A large model sees about so many images in all, within these numbers of epochs.
_IMAGES_SEEN = 10_000
_LARGE_MODELS_EPOCHS = (2, 20)
# With fewer epochs, no image is seen often enough to be learnt by heart.
_EPOCHS_TO_AUGMENT = 6
_SHIFTS_IN_A_SIDE = 8
# On smaller images a shift of one pixel already hides much.
_LEAST_SIDE_TO_SHIFT = 16
_NB_MIRRORED = 128
_LEAST_KEPT_IF_MIRRORED = 0.6
_STOCK_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss, nn.BCEWithLogitsLoss)
_WEIGHTS_OF_A_LARGE_MODEL = 1_000_000
_STEPS_FOR_THE_FULL_RATE = 100


@dataclass(frozen=True)
class Recipe:
    """A checkpoint stores these fields, so a new one needs a default that leaves earlier recipes as they were.

    :param shift: The most pixels by which an image is moved.
    :param stem_rate: A factor on the learning rate of the first convolution, which in a ViT embeds the patches.
    :param method: None for plain fine-tuning.
    :param radius_warm_up: The share of the steps over which the radius grows from zero.
    :param giving_up: The q of the generalised cross-entropy. With 0, the loss is the classifier's own.
    :param giving_up_steps: The fewest steps over which q grows from zero.
    :param even_classes: Show each class equally often.
    :param rarity_margin: The τ of logit adjustment, which asks for a wider margin on the images of a rare class.
    :param fairness: The same for a class that the model answers too seldom, so that it does not give up a hard one.
    :param stem_filter: The strength of the `StemFilter`, or 0 for none.
    """

    nb_epochs: int
    batch_size: int
    learning_rate: float
    shift: int = 0
    mirror: bool = False
    optimizer: str = "adamw"
    stem_rate: float = 1.0
    method: str | None = None
    attack_steps: int = 0
    trades_weight: float = 0.0
    radius_warm_up: float = 0.0
    giving_up: float = 0.0
    giving_up_steps: int = 1
    even_classes: bool = False
    rarity_margin: float = 0.0
    fairness: float = 0.0
    stem_filter: float = 0.0

    def warmed_up(self, nb_steps: int, total: int) -> float:
        """The share of its full size that the radius has after so many steps."""
        return min(1, nb_steps / (self.radius_warm_up * total))

    def giving_up_at(self, nb_steps: int, total: int) -> float:
        """A model that has had no time to learn must not let go of any image."""
        return self.giving_up * min(self.warmed_up(nb_steps, total), nb_steps / self.giving_up_steps)


def recipe_for(
    classifier: VisionClassifier, settings: Settings, images: TrainingImages, weights: Sequence[Tensor]
) -> Recipe:
    """The recipe for training these `weights`."""
    method = settings.chosen_method(images.has_labels)
    plain = Recipe(
        settings.nb_epochs or 1,
        settings.batch_size or _PLAIN_BATCH_SIZE,
        settings.learning_rate or _PLAIN_LEARNING_RATE,
        shift=usual_shift(classifier) if settings.augment else 0,
        mirror=bool(settings.augment),
    )
    if method is None:
        return plain
    nb_images = len(images.training)
    nb_weights = sum(weight.numel() for weight in weights)
    is_small = nb_weights < _WEIGHTS_OF_A_LARGE_MODEL
    loss = classifier.loss
    # torch's losses keep their class weights as buffers.
    weighs_classes = isinstance(loss, nn.Module) and bool(list(loss.buffers()))
    is_usual_loss = type(loss) in _STOCK_LOSSES and not weighs_classes and not getattr(loss, "label_smoothing", 0)
    # An image at chance keeps a weight of 1/e or more. With less, the hard classes among many would be dropped.
    giving_up = min(_MOST_GIVING_UP, 1 / math.log(max(2, len(np.unique(images.classes)))))
    recipe = replace(
        plain,
        nb_epochs=settings.nb_epochs or _usual_epochs(nb_images, is_small),
        method=method,
        attack_steps=_ATTACK_STEPS.get(method, 0),
        trades_weight=settings.trades_weight or _TRADES_WEIGHT,
        giving_up=giving_up if is_usual_loss else 0.0,
        even_classes=method != "fare" and not weighs_classes,
        rarity_margin=_RARITY_MARGIN if is_usual_loss else 0.0,
        fairness=_FAIRNESS if is_usual_loss else 0.0,
    )
    if settings.augment is None and recipe.nb_epochs >= _EPOCHS_TO_AUGMENT:
        shift = usual_shift(classifier) if shorter_side(classifier) >= _LEAST_SIDE_TO_SHIFT else 0
        recipe = replace(recipe, shift=shift, mirror=mirroring_keeps_classes(classifier, images, settings.seed))
    if is_small:
        recipe = _for_small_model(recipe, nb_weights, nb_images)
    else:
        recipe = _for_large_model(recipe, nb_weights, classifier)
        stem = stem_of(classifier)
        if method == "fast" and stem and stem.weight in set(weights):
            # Without the filter, a pretrained model learns to mislead an attack of one step.
            recipe = replace(recipe, stem_filter=_STEM_FILTER, attack_steps=1, radius_warm_up=0.3)
    return replace(
        recipe,
        attack_steps=settings.attack_steps or recipe.attack_steps,
        batch_size=settings.batch_size or recipe.batch_size,
        learning_rate=settings.learning_rate or recipe.learning_rate,
    )


def _usual_epochs(nb_images: int, is_small: bool) -> int:
    if is_small:
        return min(_MOST_EPOCHS, math.ceil(_EPOCHS_OF_ONE_IMAGE / math.sqrt(nb_images)))
    return int(np.clip(math.ceil(_IMAGES_SEEN / nb_images), *_LARGE_MODELS_EPOCHS))


def _for_small_model(recipe: Recipe, nb_weights: int, nb_images: int) -> Recipe:
    """Muon, whose own work is slight on small matrices. A short run has no time to recover from large steps.

    Such a model has no room for the hard classes, and would pay for them with the robustness of the others.
    """
    nb_steps = recipe.nb_epochs * math.ceil(nb_images / recipe.batch_size)
    rate = 0.015 * min(1, 20_000 / nb_weights) ** 0.4 * min(1, nb_steps / _STEPS_FOR_THE_FULL_RATE) ** 0.5
    return replace(recipe, optimizer="muon", learning_rate=rate, radius_warm_up=0.3, giving_up_steps=200, fairness=0.0)


def _for_large_model(recipe: Recipe, nb_weights: int, classifier: VisionClassifier) -> Recipe:
    """AdamW, at 4e-4 for ViT-tiny and 1e-4 for ViT-B. A CNN with batch normalisation needs far larger steps."""
    rate = 4e-4 * (5.4e6 / nb_weights) ** 0.5
    recipe = replace(recipe, batch_size=32, radius_warm_up=0.5)
    if recipe.method == MASKS:
        return replace(recipe, learning_rate=rate / 4)  # Masks leave a pretrained model's features of use as they are.
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in classifier.model.plain.modules())
    if has_batch_norm and not classifier.has_attention:
        return replace(recipe, learning_rate=10 * rate)
    return replace(recipe, learning_rate=rate, stem_rate=4)


def mirroring_keeps_classes(classifier: VisionClassifier, images: TrainingImages, seed: int) -> bool:
    """Whether the model knows every class, mirrored as well. It does not with digits, or with arrows on road signs."""
    if not images.has_labels:
        return False
    present = np.unique(images.classes[images.training])
    chosen = images.sample(max(_NB_MIRRORED, len(present)))
    right = np.zeros((2, classifier.nb_classes))
    with seeded(seed, "mirroring"):
        for part in np.array_split(chosen, math.ceil(len(chosen) / _NB_MIRRORED)):
            x = images.read(part)
            for row, batch in enumerate([x, np.flip(x, 3 if classifier.channels_first else 2).copy()]):
                is_right = Answers(classifier).labels(batch, _PLAIN_BATCH_SIZE) == images.classes[part]
                right[row] += np.bincount(images.classes[part], is_right, classifier.nb_classes)
    as_given, mirrored = right[:, present]
    return bool(as_given.sum() > len(chosen) / 2 and (mirrored > _LEAST_KEPT_IF_MIRRORED * as_given).all())


def shorter_side(classifier: VisionClassifier) -> int:
    return int(min(image_size(classifier)))


def usual_shift(classifier: VisionClassifier) -> int:
    return shorter_side(classifier) // _SHIFTS_IN_A_SIDE
