"""Checkpoints in format 1, which releases e4608a9 and aa1961b wrote."""

import hashlib
from typing import Any

import numpy as np

from art_vit.estimators.classifier import VisionClassifier
from art_vit.models.digests import digest_of
from art_vit.training.images import TrainingImages
from art_vit.training.recipe import usual_shift

_NB_SAMPLED = 32
# Format 1 stored these with their defaults filled in, so a setting that is left out fits any value.
_FILLED_IN = (
    "nb_epochs",
    "batch_size",
    "learning_rate",
    "augment",
    "method",
    "attack_steps",
    "trades_weight",
    "held_out",
)
_NOT_STORED = ("loss", "normalisation", "frozen weights")
_HARDENING = {"optimizer": "muon", "radius_warm_up": 0.1, "giving_up": 0.7, "giving_up_steps": 200}


def from_format_1(
    state: dict[str, Any], identity: dict[str, Any], classifier: VisionClassifier, images: TrainingImages
) -> dict[str, Any]:
    """The same training in the present format, with the recipe that it was begun with.

    :param identity: That of the training which is to go on. It stands wherever the file agrees with it or is silent.
    """
    old = state["settings"]
    stored = {name: old.get(name) for name in identity}
    stored |= {name: identity[name] for name in _NOT_STORED}
    stored |= {name: None for name in _FILLED_IN if identity[name] is None}
    if old["data"] == _fingerprint(images):
        stored["data"] = identity["data"]
    defences = classifier.defences
    if len(old["defences"]) == len(defences) and all(
        text in (repr(defence), str(type(defence))) for text, defence in zip(old["defences"], defences, strict=True)
    ):
        stored["defences"] = identity["defences"]
    recipe = {name: old[name] for name in ("nb_epochs", "batch_size", "learning_rate")}
    if old["augment"]:
        recipe |= {"shift": usual_shift(classifier), "mirror": True}
    watch = state.get("watch")
    if watch:
        recipe |= {name: old[name] for name in ("method", "attack_steps", "trades_weight")} | _HARDENING
        stored["held_out"] = identity["held_out"] if old["held_out"] == len(images.held_out) else old["held_out"]
        watch = {name: watch[name] for name in ("start", "kept", "kept_step", "checks")}
    reached = {name: state[name] for name in ("format", "losses", "model", "optimizer", "scaler")}
    return reached | {
        "identity": stored,
        "start": watch and digest_of(watch["start"]),
        "recipe": recipe,
        "watch": watch,
    }


def _fingerprint(images: TrainingImages) -> str:
    """Of all the labels, and a sample of the images."""
    used = images.used
    sample = images.read(used[np.linspace(0, len(used) - 1, min(len(used), _NB_SAMPLED)).astype(np.int64)])
    return hashlib.sha256(images.classes.tobytes() + sample.tobytes()).hexdigest()
