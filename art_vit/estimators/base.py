"""What all our estimators share: ART's interface on top of one tensor path."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_vit.defences.base import postprocess
from art_vit.errors import UserError
from art_vit.estimators.gradients import (
    differentiating,
    input_gradient,
    leaving_weights_out,
    ordinary,
)
from art_vit.estimators.inputs import (
    check_pixels,
    class_indices,
    clip_bounds,
    explaining_shape,
    in_batches,
    label_array,
    real_classes,
    to_tensor,
)
from art_vit.estimators.interface import Estimator
from art_vit.estimators.preprocessing import as_given, in_torch, preprocess
from art_vit.estimators.repeatability import nb_probes, probe_images, repeats_itself
from art_vit.estimators.scores import check_scores
from art_vit.estimators.single_score import BINARY_LOSSES, CLASS_LOSSES
from art_vit.models.shapes import check_input_shape

PREDICT_STEPS = ("predict", "_apply_preprocessing", "_apply_postprocessing")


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

    def train(self, mode: bool = True) -> Self:
        """This sets how the passes run, and leaves the flags of the user's layers alone."""
        self.training = mode
        self._model.training = mode
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """ART would move the model to the first GPU or the CPU, but it is on its device already."""
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """ART does this before each gradient of the images, which here leaves the weights' `.grad` alone."""


class TensorClassifier(Estimator, PyTorchClassifier):
    """A `PyTorchClassifier` that copies each batch to the device once, and computes no gradients of weights."""

    quantised = False
    only_answers = False  # Whether there is a black box inside.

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

    def pipeline(self, batches: Iterable[Tensor]) -> Tensor:
        """From pixels to scores, for `predict`, the attacks' queries, `to_module` and export alike."""
        parts = [self._outputs(self._prepared(batch)) for batch in batches]
        return self._postprocessed(check_scores(parts[0] if len(parts) == 1 else torch.cat(parts)))

    @torch.no_grad()
    def scores(self, x: Tensor) -> Tensor:
        """`predict` for one batch that is already a tensor, with a score for each class."""
        with self.in_mode(False, then=self.model.training):
            return self._paired(self.pipeline([x]).to(self._device, torch.float32))

    def predict(self, x: np.ndarray, batch_size: int = 128, training_mode: bool = False, **kwargs: Any) -> np.ndarray:
        self._check_options(kwargs)
        batches = in_batches(x, batch_size, self.device)
        if not len(x):
            return np.zeros((0, self.nb_classes), np.float32)
        with self.in_mode(training_mode), explaining_shape(self, x.shape), torch.no_grad():
            return self.pipeline(batches).numpy(force=True)

    def loss_gradient(self, x: Any, y: Any, training_mode: bool = False, **kwargs: Any) -> Any:
        with self.in_mode(training_mode), explaining_shape(self, x.shape), differentiating():
            images = self._tracked(x)
            gradient = torch.zeros(images.shape)
            if len(x):
                outputs, labels = self._outputs_and_labels(images, self._one_hot(y, len(x)))
                gradient = input_gradient(self._loss_of(outputs, labels, self._loss), images)
        return gradient.to(x.device) if isinstance(x, Tensor) else gradient.numpy(force=True)

    def class_gradient(self, x: np.ndarray, label: Any = None, training_mode: bool = False, **kwargs: Any) -> Any:
        with self.in_mode(training_mode), explaining_shape(self, x.shape), differentiating():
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
        batches = in_batches(x, batch_size, self.device)
        labels = self._one_hot(y, len(x))
        records = is_tensor and torch.is_grad_enabled()
        with self.in_mode(False), explaining_shape(self, x.shape), torch.set_grad_enabled(records):
            parts = list(map(self._outputs_and_labels, batches, labels.split(batch_size))) or [(labels, labels)]
        outputs, labels = map(torch.cat, zip(*parts, strict=True))
        # A copy, since another thread may be using the loss.
        loss_function = copy.copy(self._loss)
        loss_function.reduction = reduction
        loss = self._loss_of(outputs if is_tensor else check_scores(outputs), labels, loss_function)
        return loss if is_tensor else loss.numpy(force=True)

    def set_params(self, **kwargs: Any) -> None:
        # ART would put the model in place of its wrapper, which breaks `predict`.
        if kwargs.pop("model", self.model) is not self.model:
            raise UserError(f"The model cannot be replaced. Make a new {type(self).__name__}.")
        super().set_params(**kwargs)

    @contextmanager
    def in_mode(self, training: bool, then: bool = False) -> Iterator[None]:
        """Inside the block, this thread's passes run in train or eval mode. Afterwards they run in mode `then`."""
        self.model.training = training
        try:
            yield
        finally:
            self.model.training = then

    def _check_params(self) -> None:
        self.preprocessing_operations: list[Any] = as_given(self.preprocessing_operations)
        super()._check_params()
        # ART's APGD hands these to a stock classifier, which chains several steps only if all are in torch.
        if len(self.preprocessing_defences or []) > 1:
            self.preprocessing_defences: list[Any] = [in_torch(step) for step in self.preprocessing_defences]
        # ART's PGD for torch moves float64 to the device, and MPS has none. This makes ART take its PGD for NumPy.
        if self._device.type == "mps":
            self.all_framework_preprocessing = False

    def _check_options(self, options: dict[str, Any]) -> None:
        """ART's attacks pass `predict` options of all kinds. A subclass refuses those that it would seem to obey."""

    def _prepared(self, x: Tensor) -> Tensor:
        return self._preprocessed(x, None)[0]

    def _preprocessed(self, x: Tensor, labels: Tensor | None) -> tuple[Tensor, Any]:
        if overrides(self, "_apply_preprocessing"):
            return self._apply_preprocessing(x, labels, fit=False, no_grad=not torch.is_grad_enabled())
        return preprocess(self.preprocessing_operations, x.to(self._device), labels, fit=False)

    def _postprocessed(self, scores: Tensor) -> Tensor:
        if overrides(self, "_apply_postprocessing"):
            return torch.tensor(self._apply_postprocessing(scores.numpy(force=True), fit=False))
        for step in self.postprocessing_defences or []:
            if step.apply_predict:
                scores = postprocess(step, scores)
        return scores

    def _tracked(self, x: np.ndarray | Tensor) -> Tensor:
        return ordinary(to_tensor(x, self._device)).detach().requires_grad_()

    def _outputs(self, prepared: Tensor) -> Tensor:
        with leaving_weights_out():
            return self.model(prepared)

    def _paired(self, outputs: Tensor) -> Tensor:
        return self.model.single_score.paired(outputs) if outputs.shape[1] == 1 else outputs

    def _outputs_and_labels(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Any]:
        prepared, prepared_labels = self._preprocessed(images, labels)
        return self._outputs(prepared), prepared_labels

    def _loss_of(self, outputs: Tensor, labels: Tensor, loss: nn.Module) -> Tensor:
        if isinstance(loss, CLASS_LOSSES):
            return loss(self._paired(outputs), self.reduce_labels(labels))
        if outputs.shape[1] == 1:
            return loss(outputs, labels[:, 1:])
        return loss(outputs, labels if isinstance(loss, BINARY_LOSSES) else self.reduce_labels(labels))

    def _one_hot(self, y: Any, nb_images: int) -> Tensor:
        """Labels in any form, as one row of class weights for each image."""
        y = ordinary(y) if isinstance(y, Tensor) else torch.tensor(np.ascontiguousarray(label_array(y)))
        if y.shape == (nb_images, self.nb_classes):
            return y.to(self._device, torch.float32)
        if y.shape == (nb_images, 1) and self.nb_classes == 2 and not isinstance(self._loss, CLASS_LOSSES):
            second = y.to(self._device, torch.float32)
            return torch.cat([1 - second, second], dim=1)
        indices = torch.from_numpy(class_indices(y, real_classes(self), nb_images))
        return F.one_hot(indices, self.nb_classes).to(self._device, torch.float32)

    def _apply_preprocessing(self, x: Any, y: Any, fit: bool = False, no_grad: bool = True) -> tuple[Any, Any]:
        if fit:
            check_pixels(self, x)  # ART's trainers come this way, and not through `fit`.
        labels = None if y is None else torch.as_tensor(y)
        if labels is not None:
            labels = labels.to(self._device, torch.float32 if labels.is_floating_point() else None)
        with torch.set_grad_enabled(not no_grad):
            images, labels = preprocess(self.preprocessing_operations, to_tensor(x, self._device), labels, fit)
        if isinstance(x, Tensor):
            return images, labels
        return images.numpy(force=True), None if labels is None else labels.numpy(force=True)

    def _apply_preprocessing_gradient(self, x: np.ndarray, gradients: np.ndarray, fit: bool = False) -> np.ndarray:
        """As ART's, for any mix of preprocessors. The gradients of classes have one more axis, after the first."""
        with differentiating():
            images = self._tracked(x)
            prepared = preprocess(self.preprocessing_operations, images, None, fit)[0]
            given = to_tensor(gradients, self._device)
            per_class = given.dim() > prepared.dim()
            columns = given.unbind(1) if per_class else [given]
            found = [input_gradient((prepared * column).sum(), images, retain_graph=True) for column in columns]
        return (torch.stack(found, dim=1) if per_class else found[0]).numpy(force=True)

    def _make_model_wrapper(self, model: nn.Module) -> nn.Module:
        return _ArtWrapper(model)

    def _pop_arguments(self, attributes: dict[str, Any]) -> dict[str, Any]:
        names = [*PyTorchClassifier.estimator_params, "device"]
        arguments = {name: attributes.pop(f"_{name}" if f"_{name}" in attributes else name) for name in names}
        return {**arguments, "model": arguments["model"]._model}

    def _build(self, **arguments: Any) -> None:
        TensorClassifier.__init__(self, **arguments)


def overrides(estimator: object, *methods: str) -> bool:
    """Whether a subclass or the instance has replaced one of these methods of ours, or of ART's class for torch."""
    stock = TensorClassifier if isinstance(estimator, TensorClassifier) else PyTorchClassifier
    return any(
        name in vars(estimator) or getattr(type(estimator), name) is not getattr(stock, name) for name in methods
    )


def has_own_predict(estimator: object) -> bool:
    """Whether `predict` does other things than our tensor path would. It may hold a defence or a counter."""
    if isinstance(estimator, TensorClassifier):
        return estimator.only_answers or overrides(estimator, "predict")
    return not isinstance(estimator, PyTorchClassifier) or overrides(estimator, *PREDICT_STEPS)
