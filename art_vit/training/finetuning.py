"""Fine-tuning with the defences on (Gu et al., section 4.2), plain or adversarial."""

import hashlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from art_vit.checks import check_count, check_number
from art_vit.errors import UserError
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.gradients import differentiating
from art_vit.estimators.inputs import checked_images, class_indices, to_tensor
from art_vit.estimators.training import Images, Trainer
from art_vit.progress import progress
from art_vit.randomness import seeded
from art_vit.training.batches import Batches, augmented, limited, split_off
from art_vit.training.checkpoints import Checkpoint, save_weights
from art_vit.training.hardening import Hardener
from art_vit.training.optimizers import Muon, adamw, learning_rate_at
from art_vit.training.parts import training_only, using_stored_statistics
from art_vit.training.recipe import DEFAULT_LEARNING_RATE, Recipe, adversarial_learning_rate, chosen_recipe


@differentiating()
def finetune(
    classifier: VisionClassifier,
    x: Images,
    y: np.ndarray | None = None,
    *,
    nb_epochs: int = 1,
    batch_size: int = 64,
    learning_rate: float = DEFAULT_LEARNING_RATE,
    weight_decay: float = 0.05,
    augment: bool = False,
    max_images: int | None = None,
    last_blocks: int | None = None,
    eps: float | None = None,
    norm: float | str | None = None,
    method: str | None = None,
    attack_steps: int | None = None,
    trades_weight: float | None = None,
    held_out: int | None = None,
    checkpoint: str | Path | None = None,
    save_to: str | Path | None = None,
    seed: int = 0,
    verbose: bool = True,
) -> list[float]:
    """Train the classifier's own weights, with a short warm-up and cosine decay. Return each epoch's mean loss.

    Every step draws afresh from the defences. A classifier in half precision trains in mixed precision.

    With `eps`, it trains on adversarial examples, keeps the weights that are most robust on held-out images, and
    prints the accuracies before and after. The list of losses is then a `Hardening`, which holds these too.

    :param learning_rate: With `eps`, the default is set by the numbers of weights that train and of steps.
    :param augment: Mirror images, and shift them by up to an eighth of their size.
    :param max_images: Use only so many images, held-out ones included, with the classes as even as they can be.
    :param last_blocks: Train only so many of the last blocks and what follows them. With 0, train only the head.
    :param eps: The radius, in the units of the images.
    :param norm: `"inf"`, the default, or 2.
    :param method: `"fast"`, `"trades"` or `"fare"`. By default the first; the last where `y` is None.
    :param attack_steps: The attack's steps for each batch. By default 1 for `"fast"`, and otherwise 3.
    :param trades_weight: How much TRADES values robustness over clean accuracy; 6 by default. It selects TRADES.
    :param held_out: The number of images that are attacked and do not train. By default a tenth, and at most 256.
    :param checkpoint: A file that is kept up to date. Where it exists, training goes on from it, to the same result.
    :param save_to: A safetensors file for the final weights. They load into the plain model.
    """
    if not isinstance(classifier, VisionClassifier):
        raise TypeError(f"`finetune` takes a VisionClassifier, not {type(classifier).__name__}.")
    check_count("nb_epochs", nb_epochs)
    check_count("batch_size", batch_size)
    check_count("seed", seed, 0)
    check_number("learning_rate", learning_rate, above=True)
    check_number("weight_decay", weight_decay)
    if not len(x):
        raise UserError("There are no images to train on.")
    x = checked_images(classifier, x) if isinstance(x, np.ndarray | Tensor) else x
    labels = None if y is None else class_indices(y, classifier.nb_classes, len(x))
    classes = np.zeros(len(x), np.int64) if labels is None else labels
    training = limited(classes, max_images, seed)
    recipe = chosen_recipe(
        classifier,
        len(training),
        labels is not None,
        eps=eps,
        norm=norm,
        method=method,
        attack_steps=attack_steps,
        trades_weight=trades_weight,
        held_out=held_out,
    )
    if recipe is not None and recipe.method == "fare" and last_blocks == 0:
        raise UserError("FARE trains the layers before the head, so `last_blocks` must be at least 1.")
    settings = {
        "nb_epochs": nb_epochs,
        "batch_size": batch_size,
        "weight_decay": weight_decay,
        "augment": augment,
        "seed": seed,
        "defences": [
            repr(d) if type(d).__module__.startswith("art_vit") else str(type(d)) for d in classifier.defences
        ],
        "data": _fingerprint(classifier, x, classes, training),
        "max_images": max_images,
        "last_blocks": last_blocks,
        **({} if recipe is None else asdict(recipe)),
    }
    if recipe is not None:
        training, watched = split_off(training, classes, recipe.held_out, seed)
    batches = Batches(training, batch_size, seed)
    total = nb_epochs * batches.per_epoch

    with training_only(classifier, last_blocks) as frozen_norms, classifier.in_mode(False):
        trainer, learning_rate = _trainer(classifier, recipe, learning_rate, weight_decay, total)
        hardener = None
        if recipe is not None:
            examined = checked_images(classifier, x[watched]), None if labels is None else labels[watched]
            hardener = Hardener(trainer, recipe, *examined, total=total, batch_size=batch_size, seed=seed)
        file = Checkpoint(checkpoint, trainer, {**settings, "learning_rate": learning_rate})
        losses, watch_state = file.resume()
        if hardener and watch_state:
            hardener.watch.load_state_dict(watch_state)
        checks = hardener.steps_to_check(nb_epochs) if hardener else set()
        with progress(
            range(len(losses), total), "Fine-tuning", total=total, initial=len(losses), verbose=verbose
        ) as bar:
            for step in bar:
                if hardener and hardener.watch.collapsed:
                    break
                for group in trainer.optimizer.param_groups:
                    group["lr"] = learning_rate_at(step, total, learning_rate)
                with seeded(seed, "fine-tuning", step), using_stored_statistics(frozen_norms):
                    images = to_tensor(x[batches.at(step)], classifier.device)
                    images = augmented(images, classifier.channels_first) if augment else images
                    targets = torch.from_numpy(classes[batches.at(step)]).to(classifier.device)
                    losses.append(hardener.step(images, targets, step) if hardener else trainer.step(images, targets))
                bar.set_postfix(loss=f"{np.mean(losses[-20:]):.3f}", refresh=False)
                if hardener and len(losses) in checks:
                    hardener.check(len(losses))
                if len(losses) % batches.per_epoch == 0 or len(losses) in checks or file.is_due:
                    file.save(losses, hardener.watch.state_dict() if hardener else None)

    starts = range(0, len(losses), batches.per_epoch)
    result = [float(np.mean(losses[start : start + batches.per_epoch])) for start in starts]
    if hardener:
        result = hardener.finish(result, watched, verbose)
    if save_to is not None:
        save_weights(classifier, Path(save_to))
    return result


def _trainer(
    classifier: VisionClassifier, recipe: Recipe | None, learning_rate: float, weight_decay: float, nb_steps: int
) -> tuple[Trainer, float]:
    """The trainer, and its highest learning rate."""
    weights = [weight for weight in classifier.model.parameters() if weight.requires_grad]
    if not weights:
        raise UserError("There is no weight to train: `requires_grad` is off for all of them.")
    if recipe is None:
        return Trainer(classifier, adamw(weights, float(weight_decay))), float(learning_rate)
    optimizer = Muon(classifier.model.plain, classifier.nb_classes, float(weight_decay))
    return Trainer(classifier, optimizer, max_norm=1.0), float(
        adversarial_learning_rate(learning_rate, weights, nb_steps)
    )


def _fingerprint(classifier: VisionClassifier, x: Images, classes: np.ndarray, used: np.ndarray) -> str:
    """Of all the labels, and a sample of the images."""
    sample = checked_images(classifier, x[used[np.linspace(0, len(used) - 1, min(len(used), 32)).astype(np.int64)]])
    return hashlib.sha256(classes.tobytes() + sample.tobytes()).hexdigest()
