"""What all our estimators share: ART's interface on top of one tensor path."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_vit.checks import check_count
from art_vit.estimators.inputs import check_pixels, check_shape, class_indices, clip_bounds, to_tensor
from art_vit.estimators.preprocessing import preprocess
from art_vit.estimators.repeatability import nb_probes, probe_images, repeats_itself
from art_vit.estimators.scores import check_scores

# Some stock attacks probe a little outside the pixel range. Normalised or 0…255 images lie far beyond this.
_PROBE_TOLERANCE = 0.1


class GradientError(Exception):
    """The gradient with respect to the images cannot be used."""


class MissingGradientError(GradientError, ValueError):
    """No gradient reaches the images."""


class NonFiniteGradientError(GradientError, FloatingPointError):
    """The gradient holds NaN or infinity."""


class _ArtWrapper(nn.Module):
    """What ART expects in `_model`. Its own is a local class, which cannot be pickled."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self.get_layers: list[str] = []

    def forward(self, x: Tensor) -> list[Tensor]:
        return [self._model(x)]


class TensorClassifier(PyTorchClassifier):
    """A `PyTorchClassifier` that copies each batch to the device once, and computes no gradients of weights."""

    reject_class: int | None = None
    class_names: list[str] | None = None
    crop_pct = 1.0
    interpolation = "bicubic"

    def __init__(self, model: nn.Module, *args: Any, device: torch.device, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        self._device = device
        self._model.eval()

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
        raise ValueError(f"Attention cannot be read through {type(self).__name__}. Pass attention=None.")

    def logits(self, x: Tensor) -> Tensor:
        """Preprocessors and model, differentiably. As in ART's gradients, postprocessors are left out."""
        return self.model(self._prepared(x))

    @torch.no_grad()
    def scores(self, x: Tensor) -> Tensor:
        """`predict` for one batch that is already a tensor."""
        scores = check_scores(self.logits(x))
        if self.postprocessing_defences:
            return to_tensor(self._apply_postprocessing(scores.numpy(force=True), fit=False), scores.device)
        return scores

    def predict(self, x: np.ndarray, batch_size: int = 128, training_mode: bool = False, **kwargs: Any) -> np.ndarray:
        with self.in_mode(training_mode):
            logits = self._batched_logits(x, batch_size).numpy(force=True)
        return self._apply_postprocessing(logits, fit=False) if len(x) else logits

    def loss_gradient(self, x: Any, y: Any, training_mode: bool = False, **kwargs: Any) -> Any:
        images = self._on_device(x).detach().requires_grad_()
        gradient = torch.zeros(images.shape)
        if len(x):
            with self.in_mode(training_mode), torch.enable_grad():
                prepared, labels = preprocess(self.preprocessing_operations, images, self._one_hot(y, len(x)), False)
                gradient = input_gradient(self._loss(self.model(prepared), self.reduce_labels(labels)), images)
        return gradient.to(x.device) if isinstance(x, Tensor) else gradient.numpy(force=True)

    def class_gradient(self, x: np.ndarray, label: Any = None, training_mode: bool = False, **kwargs: Any) -> Any:
        images = self._on_device(x).detach().requires_grad_()
        if label is not None:
            label = class_indices(np.full(len(x), label) if np.ndim(label) == 0 else label, self.nb_classes, len(x))
        if not len(x):
            return np.zeros((0, self.nb_classes if label is None else 1, *x.shape[1:]), np.float32)
        with self.in_mode(training_mode), torch.enable_grad():
            logits = self.logits(images)
            if label is not None:
                logits = logits.gather(1, torch.from_numpy(label).to(logits.device)[:, None])
            gradients = [input_gradient(column.sum(), images, retain_graph=True).cpu() for column in logits.unbind(1)]
        return torch.stack(gradients, dim=1).numpy()

    def compute_loss(self, x: Any, y: Any, reduction: str = "none", **kwargs: Any) -> Any:
        is_tensor = isinstance(x, Tensor)
        logits = (
            self.logits(self._on_device(x)) if is_tensor else self._batched_logits(x, kwargs.get("batch_size", 128))
        )
        usual, self._loss.reduction = self._loss.reduction, reduction
        try:
            loss = self._loss(logits, self.reduce_labels(self._one_hot(y, len(x))))
        finally:
            self._loss.reduction = usual
        return loss if is_tensor else loss.numpy(force=True)

    def set_params(self, **kwargs: Any) -> None:
        # ART would put the model in place of its wrapper, which breaks `predict`.
        if kwargs.pop("model", self.model) is not self.model:
            raise ValueError(f"The model cannot be replaced. Make a new {type(self).__name__}.")
        super().set_params(**kwargs)

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        self._model.train(training)
        try:
            yield
        finally:
            self._model.eval()

    def _describe_like(self, source: Any) -> None:
        self.class_names, self.crop_pct, self.interpolation = source.class_names, source.crop_pct, source.interpolation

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

    @torch.no_grad()
    def _batched_logits(self, x: np.ndarray, batch_size: int) -> Tensor:
        parts = [self.logits(batch) for batch in self._batches(x, batch_size)]
        return check_scores(torch.cat(parts)) if parts else torch.zeros(0, self.nb_classes, device=self._device)

    def _one_hot(self, y: Any, nb_images: int) -> Tensor:
        y = y if isinstance(y, Tensor) else torch.tensor(np.ascontiguousarray(y))
        binary_loss = self._reduce_labels and not self._int_labels
        if len(y) == nb_images and y.dim() == 2 and (y.shape[1] == self.nb_classes or binary_loss):
            return y.to(self._device, torch.float32)
        indices = torch.from_numpy(class_indices(y, self.nb_classes - (self.reject_class is not None), nb_images))
        return (indices[:, None] if binary_loss else F.one_hot(indices, self.nb_classes)).to(
            self._device, torch.float32
        )

    def _apply_preprocessing(self, x: Any, y: Any, fit: bool = False, no_grad: bool = True) -> tuple[Any, Any]:
        labels = None if y is None else torch.as_tensor(y, device=self._device)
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


def input_gradient(objective: Tensor, x: Tensor, retain_graph: bool = False) -> Tensor:
    gradient = None
    if objective.requires_grad:
        gradient = torch.autograd.grad(objective, x, retain_graph=retain_graph, allow_unused=True)[0]
    if gradient is None:
        raise MissingGradientError(
            "No gradient reaches the input: the model or a preprocessor detaches it. Wrap it in `BPDA`."
        )
    if not gradient.sum().isfinite():
        raise NonFiniteGradientError('The gradient holds NaN or infinity. In half precision, try precision="float32".')
    return gradient
