"""Fine-tuning with the defences on (Gu et al., section 4.2), plain, adversarial or for a proof."""

from pathlib import Path

import numpy as np

from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.training import Images
from art_vit.training.loop import Training
from art_vit.training.settings import Settings


def finetune(
    classifier: VisionClassifier,
    x: Images,
    y: np.ndarray | None = None,
    *,
    nb_epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float = 0.05,
    augment: bool | None = None,
    max_images: int | None = None,
    last_blocks: int | None = None,
    eps: float | None = None,
    norm: float | str | None = None,
    method: str | None = None,
    attack_steps: int | None = None,
    trades_weight: float | None = None,
    sticker: int | None = None,
    sigma: float | None = None,
    held_out: int | None = None,
    checkpoint: str | Path | None = None,
    seed: int = 0,
    verbose: bool = True,
) -> list[float]:
    """Train the classifier's own weights on its own loss, with a short warm-up and cosine decay.

    Every step draws afresh from the defences. A classifier in half precision trains in mixed precision. One of `eps`,
    `sticker` and `sigma` hardens the model, and prints the figures of held-out images before and after.

    :param nb_epochs: By default 1. In hardening, it follows from the number of images.
    :param batch_size: By default 64, or 32 to harden a million weights or more.
    :param learning_rate: By default 1e-4. In hardening, it follows from the number of weights that train.
    :param augment: Mirror images, and shift them by up to an eighth of their size. By default, a hardening of many
        epochs shifts them, and mirrors them if the model knows every class in a mirror too.
    :param max_images: Use only so many images, held-out ones included, with the classes as even as they can be.
    :param last_blocks: Train only so many of the last blocks and what follows them. With 0, train only the head.
    :param eps: Train on adversarial examples of this radius, in the units of the images.
    :param norm: `"inf"`, the default, or 2.
    :param method: `"fast"`, `"trades"` or `"fare"`. By default the first; the last where `y` is None.
    :param attack_steps: The attack's steps for each batch. By default 1 or 2 for `"fast"`, and otherwise 3.
    :param trades_weight: How much TRADES values robustness over clean accuracy; 6 by default. It selects TRADES.
    :param sticker: Train for `PatchCleanser(classifier, sticker)`, under the pairs of its masks that do most harm.
    :param sigma: Train for `SmoothedClassifier(classifier, sigma)`, to answer alike under its noise. The figures are
        those of its proof for the L2 radius `sigma`.
    :param held_out: The number of images that are measured and do not train. By default a tenth, and at most 256.
    :param checkpoint: A file that is kept up to date. Where it exists, training goes on from it, to the same result.
    :return: Each epoch's mean loss. In hardening, the list is a `Hardening`, which has the accuracies too.
    :raises TrainingFailed: If the loss is not finite, or hardening only harms. The model is then as it was.
    """
    if not isinstance(classifier, VisionClassifier):
        raise TypeError(f"`finetune` takes a VisionClassifier, not {type(classifier).__name__}.")
    settings = Settings(
        nb_epochs=nb_epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        augment=augment,
        max_images=max_images,
        last_blocks=last_blocks,
        eps=eps,
        norm=norm,
        method=method,
        attack_steps=attack_steps,
        trades_weight=trades_weight,
        sticker=sticker,
        sigma=sigma,
        held_out=held_out,
        seed=seed,
    )
    training = Training(classifier, x, y, settings, verbose)
    if checkpoint is not None:
        training.resume(Path(checkpoint))
    if verbose and training.change:
        print(training)
    return training.run()
