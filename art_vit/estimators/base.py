"""What all our estimators share: ART's interface on top of one tensor path."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_vit.checks import check_count
from art_vit.errors import UserError
from art_vit.estimators.gradients import (
    GradientError,
    MissingGradientError,
    NonFiniteGradientError,
    differentiating,
    input_gradient,
    leaving_weights_out,
    ordinary,
)
from art_vit.estimators.inputs import (
    art_callers,
    check_one_label_each,
    check_pixels,
    check_shape,
    class_indices,
    clip_bounds,
    real_classes,
    to_tensor,
)
from art_vit.estimators.interface import Classifier
from art_vit.estimators.preprocessing import preprocess
from art_vit.estimators.repeatability import nb_probes, probe_images, repeats_itself
from art_vit.estimators.scores import check_scores
from art_vit.estimators.single_score import BINARY_LOSSES, CLASS_LOSSES
from art_vit.models import Pretrained
from art_vit.models.shapes import check_input_shape
from art_vit.models.stored import StoredEnsemble

__all__ = [
    "Classifier",
    "GradientError",
    "MissingGradientError",
    "NonFiniteGradientError",
    "TensorClassifier",
    "has_own_predict",
    "input_gradient",
]

# Some attacks probe a little outside the pixel range. Normalised or 0…255 images lie far beyond this.
_PROBE_TOLERANCE = 0.1


class _ArtWrapper(nn.Module):
    """What ART expects in `_model`. Its own is a local class, which cannot be pickled."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self.get_layers: list[str] = []

    def forward(self, x: Tensor) -> list[Tensor]:
        return [self._model(x)]

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return self._model.parameters(recurse)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """ART does this before each gradient of the images, which here leaves the weights' `.grad` alone."""


class TensorClassifier(PyTorchClassifier):
    """A `PyTorchClassifier` that copies each batch to the device once, and computes no gradients of weights."""

    reject_class: int | None = None
    class_names: list[str] | None = None
    crop_pct = 1.0
    interpolation = "bicubic"

    def __init__(self, model: nn.Module, *args: Any, device: torch.device, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        check_input_shape(self.input_shape)
        self._device = device
        self._model.eval()
        self._check_params()

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest type that the estimator computes in at present."""
        raise NotImplementedError

    @property
    def is_deterministic(self) -> bool:
        """Whether the estimator is seen, now, to draw nothing and to repeat its scores on a few fixed images.

        A `predict` of the user's own is never called for this, since its calls may be counted, so it gives False.
        """
        if has_own_predict(self):
            return False
        count = nb_probes(math.prod(self.input_shape))
        return repeats_itself(self.scores, probe_images(self.input_shape, *clip_bounds(self, self.device), count))

    @property
    def has_attention(self) -> bool:
        raise UserError(f"Attention cannot be read through {type(self).__name__}. Pass attention=None.")

    def logits(self, x: Tensor) -> Tensor:
        """A differentiable score for each class. As in ART's gradients, postprocessors are left out."""
        return self._paired(self._outputs(self._prepared(x)))

    @torch.no_grad()
    def scores(self, x: Tensor) -> Tensor:
        """`predict` for one batch that is already a tensor, with a score for each class."""
        with self.in_mode(False, then=self.model.training):
            scores = check_scores(self._outputs(self._prepared(x)))
        if self.postprocessing_defences:
            scores = to_tensor(self._apply_postprocessing(scores.numpy(force=True), fit=False), scores.device)
        return self._paired(scores)

    def predict(self, x: np.ndarray, batch_size: int = 128, training_mode: bool = False, **kwargs: Any) -> np.ndarray:
        with self.in_mode(training_mode), torch.no_grad():
            parts = [self._outputs(self._prepared(batch)) for batch in self._batches(x, batch_size)]
        if not parts:
            return np.zeros((0, self.nb_classes), np.float32)
        return self._apply_postprocessing(check_scores(torch.cat(parts)).numpy(force=True), fit=False)

    def loss_gradient(self, x: Any, y: Any, training_mode: bool = False, **kwargs: Any) -> Any:
        with self.in_mode(training_mode), differentiating():
            images = self._tracked(x)
            gradient = torch.zeros(images.shape)
            if len(x):
                outputs, labels = self._outputs_and_labels(images, self._one_hot(y, len(x)))
                gradient = input_gradient(self._loss_of(outputs, labels, self._loss), images)
        return gradient.to(x.device) if isinstance(x, Tensor) else gradient.numpy(force=True)

    def class_gradient(self, x: np.ndarray, label: Any = None, training_mode: bool = False, **kwargs: Any) -> Any:
        with self.in_mode(training_mode), differentiating():
            images = self._tracked(x)
            if label is not None:
                label = class_indices(np.full(len(x), label) if np.ndim(label) == 0 else label, self.nb_classes, len(x))
            if not len(x):
                return np.zeros((0, self.nb_classes if label is None else 1, *x.shape[1:]), np.float32)
            outputs = self._outputs(self._prepared(images))
            if label is not None and outputs.shape[1] > 1:
                # An EoT preprocessor makes several rows of each image.
                rows = torch.from_numpy(label.repeat(len(outputs) // len(x))).to(outputs.device)
                outputs = outputs.gather(1, rows[:, None])
            gradients = [input_gradient(column.sum(), images, retain_graph=True).cpu() for column in outputs.unbind(1)]
        return torch.stack(gradients, dim=1).numpy()

    def compute_loss(self, x: Any, y: Any, reduction: str = "none", **kwargs: Any) -> Any:
        is_tensor = isinstance(x, Tensor)
        batch_size = max(1, len(x)) if is_tensor else kwargs.get("batch_size", 128)
        batches = self._batches(x, batch_size)
        labels = self._one_hot(y, len(x))
        with self.in_mode(False), torch.set_grad_enabled(is_tensor and torch.is_grad_enabled()):
            parts = list(map(self._outputs_and_labels, batches, labels.split(batch_size))) or [(labels, labels)]
        outputs, labels = map(torch.cat, zip(*parts, strict=True))
        # A copy, since another thread may be using the loss.
        loss_function = copy.copy(self._loss)
        loss_function.reduction = reduction
        loss = self._loss_of(outputs if is_tensor else check_scores(outputs), labels, loss_function)
        return loss if is_tensor else loss.numpy(force=True)

    def save_pretrained(self, folder: str | Path, *, own_module: bool = False) -> None:
        """Store the weights, preprocessing, class names and defences, and check that they load to the same scores.

        :param own_module: Store no architecture, even for a module of timm or transformers. Loading then needs `model`.
        """
        from art_vit.estimators.saving import save_classifier

        save_classifier(self, Path(folder).expanduser(), own_module)

    def to_module(self) -> nn.Module:
        """A copy of all that `predict` does, as one module in eval mode. Its draws are fresh, whatever the seed."""
        from art_vit.estimators.serving.module import served_model

        return served_model(self)

    def set_params(self, **kwargs: Any) -> None:
        # ART would put the model in place of its wrapper, which breaks `predict`.
        if kwargs.pop("model", self.model) is not self.model:
            raise UserError(f"The model cannot be replaced. Make a new {type(self).__name__}.")
        super().set_params(**kwargs)

    @contextmanager
    def in_mode(self, training: bool, then: bool = False) -> Iterator[None]:
        self._model.train(training)
        try:
            yield
        finally:
            self._model.train(then)

    def _check_params(self) -> None:
        super()._check_params()
        # ART's PGD for torch moves float64 to the device, and MPS has none. This makes ART take its PGD for NumPy.
        if self._device.type == "mps":
            self.all_framework_preprocessing = False

    def _describe_like(self, source: "TensorClassifier | Pretrained | StoredEnsemble") -> None:
        self.class_names = source.class_names
        self.crop_pct = source.crop_pct
        self.interpolation = source.interpolation

    def _prepared(self, x: Tensor) -> Tensor:
        return preprocess(self.preprocessing_operations, x.to(self._device), None, fit=False)[0]

    def _on_device(self, x: np.ndarray | Tensor) -> Tensor:
        check_shape(self, tuple(x.shape))
        images = to_tensor(x, self._device)
        check_pixels(self, images, _PROBE_TOLERANCE)
        return images

    def _batches(self, x: np.ndarray | Tensor, batch_size: int) -> Iterator[Tensor]:
        check_count("batch_size", batch_size)
        check_shape(self, tuple(x.shape))
        return (self._on_device(x[start : start + batch_size]) for start in range(0, len(x), batch_size))

    def _tracked(self, x: np.ndarray | Tensor) -> Tensor:
        return ordinary(self._on_device(x)).detach().requires_grad_()

    def _outputs(self, prepared: Tensor) -> Tensor:
        with leaving_weights_out():
            return self.model(prepared)

    def _paired(self, outputs: Tensor) -> Tensor:
        return self.model.single_score.paired(outputs) if outputs.shape[1] == 1 else outputs

    def _outputs_and_labels(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Any]:
        prepared, prepared_labels = preprocess(self.preprocessing_operations, images, labels, fit=False)
        return self._outputs(prepared), prepared_labels

    def _loss_of(self, outputs: Tensor, labels: Tensor, loss: nn.Module) -> Tensor:
        if isinstance(loss, CLASS_LOSSES):
            return loss(self._paired(outputs), self.reduce_labels(labels))
        if outputs.shape[1] == 1:
            return loss(outputs, labels[:, 1:])
        return loss(outputs, labels if isinstance(loss, BINARY_LOSSES) else self.reduce_labels(labels))

    def _one_hot(self, y: Any, nb_images: int) -> Tensor:
        """Labels in any form, as one row of class weights for each image."""
        if not isinstance(y, list | tuple) or len({np.shape(label) for label in y}) < 2:
            y = ordinary(y) if isinstance(y, Tensor) else torch.tensor(np.ascontiguousarray(y))
            if y.shape == (nb_images, self.nb_classes):
                self._check_one_label_each(y)
                return y.to(self._device, torch.float32)
            if y.shape == (nb_images, 1) and self.nb_classes == 2 and not isinstance(self._loss, CLASS_LOSSES):
                second = y.to(self._device, torch.float32)
                return torch.cat([1 - second, second], dim=1)
        indices = torch.from_numpy(class_indices(y, real_classes(self), nb_images))
        return F.one_hot(indices, self.nb_classes).to(self._device, torch.float32)

    def _check_one_label_each(self, rows: np.ndarray | Tensor) -> None:
        # A loss of the user's own may take such rows, and ART makes them itself where a model's scores tie.
        if self._reduce_labels and not art_callers():
            check_one_label_each(rows)

    def _apply_preprocessing(self, x: Any, y: Any, fit: bool = False, no_grad: bool = True) -> tuple[Any, Any]:
        labels = None if y is None else torch.as_tensor(y)
        if labels is not None:
            labels = labels.to(self._device, torch.float32 if labels.is_floating_point() else None)
        with torch.set_grad_enabled(not no_grad):
            images, labels = preprocess(self.preprocessing_operations, to_tensor(x, self._device), labels, fit)
        if isinstance(x, Tensor):
            return images, labels
        return images.numpy(force=True), None if labels is None else labels.numpy(force=True)

    def _make_model_wrapper(self, model: nn.Module) -> nn.Module:
        return _ArtWrapper(model)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self).copy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def has_own_predict(estimator: object) -> bool:
    """Whether `predict` is other than ours or ART's for torch. It may hold a defence or a counter."""
    stock = TensorClassifier if isinstance(estimator, TensorClassifier) else PyTorchClassifier
    return (
        not isinstance(estimator, stock) or type(estimator).predict is not stock.predict or "predict" in vars(estimator)
    )
