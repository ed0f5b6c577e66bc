"""ART's preprocessors as one differentiable chain on tensors."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from art.preprocessing.standardisation_mean_std.pytorch import StandardisationMeanStdPyTorch
from art.preprocessing.standardisation_mean_std.utils import broadcastable_mean_std
from torch import Tensor

from art_vit.defences.base import is_built_in


class Normalise(StandardisationMeanStdPyTorch):
    """ART's standardisation, with constants that follow the images' device and stay there."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._constants: dict[tuple[object, ...], list[Tensor]] = {}

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        key = x.device, x.shape[1:], self.mean.tobytes(), self.std.tobytes()
        if key not in self._constants:
            with torch.inference_mode(False):
                shaped = broadcastable_mean_std(x, self.mean, self.std)
                self._constants[key] = [torch.tensor(values, device=x.device) for values in shaped]
        mean, std = self._constants[key]
        return (x - mean).div_(std), y


def placed_on(step: Any, device: torch.device) -> Any:
    """The preprocessor, or a `(mean, std)` pair, in a form that runs on `device`."""
    if isinstance(step, tuple):
        step = Normalise(*step, device_type="cpu")
    elif type(step) is StandardisationMeanStdPyTorch:
        step = Normalise(step.mean, step.std, step.apply_fit, step.apply_predict, device_type="cpu")
    if isinstance(step, PreprocessorPyTorch) and step.device != device:
        step = copy.copy(step)
        step._device = device
    return step


class _EstimatedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, result: np.ndarray, step: Preprocessor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.step = step
        return torch.tensor(np.ascontiguousarray(result), dtype=x.dtype, device=x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        estimate = ctx.step.estimate_gradient(ctx.saved_tensors[0].numpy(force=True), gradient.numpy(force=True))
        return torch.as_tensor(estimate).to(gradient), None, None


class InTorch(PreprocessorPyTorch):
    """A NumPy preprocessor on tensors, with its own estimate of the gradient."""

    def __init__(self, inner: Preprocessor) -> None:
        super().__init__(
            device_type="cpu", is_fitted=True, apply_fit=inner.apply_fit, apply_predict=inner.apply_predict
        )
        self.inner = inner

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        result, labels = self.inner(x.numpy(force=True).copy(), None if y is None else y.numpy(force=True))
        x = _EstimatedGradient.apply(x, result, self.inner)
        return x, None if labels is None else torch.as_tensor(labels, device=x.device)


def in_torch(step: Preprocessor) -> PreprocessorPyTorch:
    return step if isinstance(step, PreprocessorPyTorch) else InTorch(step)


def as_given(steps: Sequence[Preprocessor] | None) -> list[Preprocessor]:
    """The steps, each without its `InTorch`."""
    return [step.inner if isinstance(step, InTorch) else step for step in steps or []]


def preprocess(steps: Sequence[Preprocessor], x: Tensor, y: Tensor | None, fit: bool) -> tuple[Tensor, Tensor | None]:
    for step in steps:
        if step.apply_fit if fit else step.apply_predict:
            # The images may be the user's own array, and a step may change them in place.
            x, y = in_torch(step).forward(x if is_built_in(step) else x.clone(), y)
    return x, y
