"""The file from which an interrupted training goes on, and copies of a model's weights."""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from art_vit.errors import UserError
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.training import Trainer
from art_vit.files import replacing

CHECKPOINT_FORMAT = 1
_SECONDS_BETWEEN_CHECKPOINTS = 120

Weights = dict[str, Tensor]


def copied_weights(classifier: VisionClassifier) -> Weights:
    return {name: value.to("cpu", copy=True) for name, value in classifier.model.state_dict().items()}


@contextmanager
def with_weights(classifier: VisionClassifier, weights: Weights) -> Iterator[None]:
    present = copied_weights(classifier)
    try:
        classifier.model.load_state_dict(weights)
        yield
    finally:
        classifier.model.load_state_dict(present)


def save_weights(classifier: VisionClassifier, path: Path) -> None:
    plain = getattr(classifier.model.plain, "_orig_mod", classifier.model.plain)
    with replacing(path) as file:
        file.write(safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in plain.state_dict().items()}))


class Checkpoint:
    """With no `path`, it keeps nothing. A setting that is None may be missing from the file."""

    def __init__(self, path: str | Path | None, trainer: Trainer, settings: dict[str, Any]) -> None:
        self._path = None if path is None else Path(path)
        self._trainer = trainer
        # NumPy's numbers would not load with `weights_only`.
        self._settings = {k: v.item() if isinstance(v, np.generic) else v for k, v in settings.items()}
        self._saved_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def save(self, losses: list[float], watch: dict[str, Any] | None) -> None:
        if self._path is None:
            return
        state = {
            "format": CHECKPOINT_FORMAT,
            "settings": self._settings,
            "losses": losses,
            "model": self._trainer.classifier.model.state_dict(),
            "optimizer": self._trainer.optimizer.state_dict(),
            "scaler": self._trainer.scaler.state_dict(),
            "watch": watch,
        }
        with replacing(self._path) as file:
            torch.save(state, file)
        self._saved_at = time.monotonic()

    def resume(self) -> tuple[list[float], dict[str, Any] | None]:
        """Restore the model and the optimizer. Return each step's loss so far, and the state of the watch."""
        path = self._path
        trainer = self._trainer
        if path is None or not path.exists():
            return [], None
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, IndexError, KeyError, pickle.UnpicklingError) as error:
            raise UserError(f"{path} is damaged, or is not a checkpoint. Move it away to start again.") from error
        if not isinstance(state, dict) or state.get("format") != CHECKPOINT_FORMAT:
            raise UserError(
                f"{path} is not a fine-tuning checkpoint in format {CHECKPOINT_FORMAT}. Choose another file."
            )
        names = {**self._settings, **state["settings"]}
        changed = [name for name in names if state["settings"].get(name) != self._settings.get(name)]
        if changed:
            raise UserError(
                f"{path} was made with other values of {', '.join(changed)}. Restore them, or choose another file."
            )
        if _shapes(state["model"]) != _shapes(trainer.classifier.model.state_dict()):
            raise UserError(f"{path} was made with another model. Choose another file.")
        trainer.optimizer.load_state_dict(state["optimizer"])
        trainer.classifier.model.load_state_dict(state["model"])
        if state["scaler"]:
            trainer.scaler.load_state_dict(state["scaler"])
        return state["losses"], state.get("watch")


def _shapes(weights: Weights) -> dict[str, object]:
    return {name: getattr(value, "shape", None) for name, value in weights.items()}
