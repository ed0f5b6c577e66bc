"""ART's defences and users' own: their ranges, and what they need to run and to be attacked."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from art.defences import postprocessor, preprocessor
from art.defences.postprocessor import Postprocessor
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from torch import Tensor

from art_vit.defences.base import (
    TensorPostprocessor,
    check_score_per_class,
    is_largest,
    postprocess,
    rejections,
    sum_to_one,
)
from art_vit.defences.strength import StrengthRange
from art_vit.randomness import seeded

# ART's defences that change the answer to an image, with the range of their first own argument.
STOCK_RANGES: dict[type, StrengthRange | None] = {
    preprocessor.JpegCompression: StrengthRange(95, 5),
    preprocessor.FeatureSqueezing: StrengthRange(7, 1),
    preprocessor.SpatialSmoothing: StrengthRange(2, 9),
    preprocessor.SpatialSmoothingPyTorch: StrengthRange(2, 9),
    preprocessor.TotalVarMin: StrengthRange(0.95, 0.05),
    postprocessor.ClassLabels: None,
    postprocessor.GaussianNoise: StrengthRange(0.01, 10.0),
    postprocessor.HighConfidence: StrengthRange(0.01, 0.5),
    postprocessor.ReverseSigmoid: StrengthRange(0.05, 1.0),
    postprocessor.Rounded: StrengthRange(6, 1),
}
READS_PROBABILITIES = (postprocessor.HighConfidence, postprocessor.ReverseSigmoid)
_SUM_TOLERANCE = 1e-2


def stock_defences() -> dict[str, type]:
    """ART's preprocessors and postprocessors, by name."""
    found = {**vars(preprocessor), **vars(postprocessor), "ClassLabels": ClassLabels}
    return {name: kind for name, kind in found.items() if inspect.isclass(kind) and not inspect.isabstract(kind)}


class ClassLabels(TensorPostprocessor, postprocessor.ClassLabels):
    """ART's own marks, in every row, the labels of all the images in the batch."""

    def forward(self, scores: Tensor) -> Tensor:
        check_score_per_class(self, scores)
        return (is_largest(scores) & ~rejections(scores)[:, None]).to(scores.dtype)


class OnProbabilities(TensorPostprocessor):
    """A postprocessor that expects probabilities, behind a model that may return logits."""

    def __init__(self, inner: Postprocessor) -> None:
        super().__init__(is_fitted=True, apply_fit=inner.apply_fit, apply_predict=inner.apply_predict)
        self.inner = inner

    def forward(self, scores: Tensor) -> Tensor:
        check_score_per_class(self.inner, scores)
        rejected = rejections(scores)[:, None]
        filled = torch.where(rejected, 1 / scores.shape[1], scores)
        probabilities = torch.where(sum_to_one(filled, _SUM_TOLERANCE), filled, filled.softmax(1))
        changed = postprocess(self.inner, probabilities)
        return changed.masked_fill(rejected.to(changed.device), 0)


class StandInGradient(PreprocessorPyTorch):
    """BPDA for one preprocessor: its own result, with the gradient of its `estimate_forward` or of the identity."""

    def __init__(self, inner: PreprocessorPyTorch) -> None:
        super().__init__(is_fitted=True, apply_fit=inner.apply_fit, apply_predict=inner.apply_predict)
        self.inner = inner

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        with torch.no_grad():
            result, labels = self.inner.forward(x.detach().clone(), y)  # It may work in place.
        if not (torch.is_grad_enabled() and x.requires_grad):
            return result, labels
        has_estimate = type(self.inner).estimate_forward is not PreprocessorPyTorch.estimate_forward
        stand_in = self.inner.estimate_forward(x.clone(), y) if has_estimate else x
        return result + (stand_in - stand_in.detach()), labels


def with_gradient(step: Any, input_shape: tuple[int, ...], device: torch.device) -> Any:
    """The defence, in BPDA if it is seen to pass no gradient. ART's NumPy preprocessors bring a stand-in themselves."""
    if not isinstance(step, PreprocessorPyTorch):
        return step
    with seeded(0, "gradient probe"):
        passes = _passes_gradient(step.forward, torch.rand(2, *input_shape).to(device))
    return step if passes else StandInGradient(step)


@torch.enable_grad()
def _passes_gradient(forward: Callable[[Tensor, None], tuple[Tensor, Any]], x: Tensor) -> bool:
    try:
        result = forward(x.requires_grad_(), None)[0]
        gradient = torch.autograd.grad(result, x, torch.rand_like(result))[0]
    except RuntimeError:
        # It detaches its input, or leaves torch. If it cannot run at all, the estimator's first pass says why.
        return False
    return bool(gradient.any() and gradient.isfinite().all())
