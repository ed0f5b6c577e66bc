"""Gradient steps on a classifier's weights."""

from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.precision import DTYPES


class Images(Protocol):
    """An array, or anything that loads a batch when indexed with an array of positions."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


class Trainer:
    """Trains on the path that `predict` takes, defences included, in mixed precision where the classifier is half.

    :param max_norm: Shorten the weights' gradient to this length before each step.
    """

    def __init__(
        self, classifier: VisionClassifier, optimizer: torch.optim.Optimizer, max_norm: float | None = None
    ) -> None:
        self.classifier = classifier
        self.optimizer = optimizer
        self.max_norm = max_norm
        self.scaler = torch.amp.GradScaler(classifier.device.type, enabled=classifier.precision == "float16")

    @torch.enable_grad()
    def step(self, x: Tensor, labels: Tensor) -> float:
        logits = self.logits(x)
        return self.descend(F.cross_entropy(logits, labels.to(logits.device)))

    def logits(self, x: Tensor) -> Tensor:
        """A pass in training mode."""
        classifier = self.classifier
        prepared = classifier._prepared(x)
        half = classifier.precision != "float32"
        with classifier.in_mode(True), torch.autocast(classifier.device.type, DTYPES[classifier.precision], half):
            return classifier._paired(classifier.model(prepared))

    def descend(self, loss: Tensor) -> float:
        if not loss.isfinite():
            raise FloatingPointError("The training loss is NaN or infinite. Lower the learning rate.")
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        if self.max_norm is not None:
            self.scaler.unscale_(self.optimizer)
            weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
            torch.nn.utils.clip_grad_norm_(weights, self.max_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.item()
