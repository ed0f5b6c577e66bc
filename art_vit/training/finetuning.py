"""Fine-tuning with the defences on (Gu et al., section 4.2)."""

import hashlib
import math
import pickle
import time
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.checks import check_count, check_number
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.inputs import checked_images, class_indices, to_tensor
from art_vit.estimators.training import Images, Trainer
from art_vit.files import replacing
from art_vit.progress import progress
from art_vit.randomness import derive_seed, seeded

CHECKPOINT_FORMAT = 1
_SECONDS_BETWEEN_CHECKPOINTS = 120


def finetune(
    classifier: VisionClassifier,
    x: Images,
    y: np.ndarray,
    *,
    nb_epochs: int = 1,
    batch_size: int = 64,
    learning_rate: float = 1e-4,
    weight_decay: float = 0.05,
    augment: bool = False,
    checkpoint: str | Path | None = None,
    save_to: str | Path | None = None,
    seed: int = 0,
    verbose: bool = True,
) -> list[float]:
    """Train the classifier's own weights with AdamW, a short warm-up and cosine decay. Return each epoch's mean loss.

    Every step draws afresh from the defences. A classifier in half precision trains in mixed precision.

    :param augment: Mirror images, and shift them by up to an eighth of their size.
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
        raise ValueError("There are no images to train on.")
    x = checked_images(classifier, x) if isinstance(x, np.ndarray | Tensor) else x
    labels = class_indices(y, classifier.nb_classes, len(x))
    weights = [weight for weight in classifier.model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    trainer = Trainer(classifier, torch.optim.AdamW(groups))
    sample = checked_images(classifier, x[np.linspace(0, len(x) - 1, min(len(x), 32)).astype(np.int64)])
    settings = {
        "nb_epochs": nb_epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "weight_decay": weight_decay,
        "augment": augment,
        "seed": seed,
        "defences": [
            repr(d) if type(d).__module__.startswith("art_vit") else str(type(d)) for d in classifier.defences
        ],
        "data": hashlib.sha256(labels.tobytes() + sample.tobytes()).hexdigest(),
    }
    path = None if checkpoint is None else Path(checkpoint)
    losses = _resume(path, trainer, settings) if path is not None and path.exists() else []
    # Even batches, since a last one of a single image breaks batch normalisation.
    per_epoch = max(1, min(math.ceil(len(x) / batch_size), len(x) // min(2, batch_size)))
    total, saved_at, batches = nb_epochs * per_epoch, time.monotonic(), None
    with progress(range(len(losses), total), "Fine-tuning", total=total, initial=len(losses), verbose=verbose) as steps:
        for step in steps:
            epoch, position = divmod(step, per_epoch)
            if batches is None or position == 0:
                order = np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(len(x))
                batches = np.array_split(order, per_epoch)
            for group in trainer.optimizer.param_groups:
                group["lr"] = (
                    learning_rate * min(1, (step + 1) / (0.05 * total)) * math.cos(step / total * math.pi / 2) ** 2
                )
            with seeded(seed, "fine-tuning", step):
                images = to_tensor(x[batches[position]], classifier.device)
                images = _augmented(images, classifier.channels_first) if augment else images
                losses.append(trainer.step(images, torch.from_numpy(labels[batches[position]])))
            steps.set_postfix(loss=f"{np.mean(losses[-20:]):.3f}", refresh=False)
            due = position == per_epoch - 1 or time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
            if path is not None and due:
                _save(path, trainer, settings, losses)
                saved_at = time.monotonic()
    if save_to is not None:
        plain = getattr(classifier.model.plain, "_orig_mod", classifier.model.plain)
        with replacing(Path(save_to)) as file:
            file.write(safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in plain.state_dict().items()}))
    return np.reshape(losses, (nb_epochs, per_epoch)).mean(1).tolist()


def _augmented(x: Tensor, channels_first: bool) -> Tensor:
    x = x if channels_first else x.movedim(3, 1)
    (B, _, H, W), reach = x.shape, min(x.shape[2:]) // 8
    padded = F.pad(x, (reach,) * 4, mode="reflect")
    offsets = torch.randint(2 * reach + 1, (B, 2)).tolist()
    x = torch.stack(
        [image[:, top : top + H, left : left + W] for image, (top, left) in zip(padded, offsets, strict=True)]
    )
    x = torch.where(torch.rand(B, 1, 1, 1).to(x.device) < 0.5, x.flip(3), x)
    return x if channels_first else x.movedim(1, 3)


def _save(path: Path, trainer: Trainer, settings: dict[str, Any], losses: list[float]) -> None:
    state = {
        "format": CHECKPOINT_FORMAT,
        "settings": settings,
        "losses": losses,
        "model": trainer.classifier.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "scaler": trainer.scaler.state_dict(),
    }
    with replacing(path) as file:
        torch.save(state, file)


def _resume(path: Path, trainer: Trainer, settings: dict[str, Any]) -> list[float]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, IndexError, KeyError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged, or no checkpoint. Move it away to start again.") from error
    if not isinstance(state, dict) or state.get("format") != CHECKPOINT_FORMAT:
        raise ValueError(f"{path} is no fine-tuning checkpoint in format {CHECKPOINT_FORMAT}. Choose another file.")
    changed = [name for name, value in settings.items() if state["settings"][name] != value]
    if changed:
        raise ValueError(f"{path} was made with other {', '.join(changed)}. Restore them, or choose another file.")
    try:
        trainer.classifier.model.load_state_dict(state["model"])
    except RuntimeError as error:
        raise ValueError(f"{path} was made with another model. Choose another file.") from error
    trainer.optimizer.load_state_dict(state["optimizer"])
    if state["scaler"]:
        trainer.scaler.load_state_dict(state["scaler"])
    return state["losses"]
