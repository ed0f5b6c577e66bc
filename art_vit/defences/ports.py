"""ART's defences that run in NumPy, once more in torch, so that a graph can hold them. Nothing branches on values."""

from collections.abc import Callable
from typing import Any

import torch
from art.defences import postprocessor
from art.defences.preprocessor import FeatureSqueezing
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from torch import Tensor

from art_vit.defences.base import TensorPostprocessor, sum_to_one
from art_vit.defences.foreign import OnProbabilities, StandInGradient
from art_vit.randomness import RandomStream

# Both are ART's.
_SUM_TOLERANCE = 1e-3
_LEAST_PROBABILITY = 1e-9


def ported(step: Any) -> Any:
    """The step in torch, where we have it so. A subclass may do something else, and stays as it is."""
    if type(step) is StandInGradient:
        return ported(step.inner)
    if type(step) is OnProbabilities:
        return OnProbabilities(ported(step.inner))
    if type(step) is FeatureSqueezing:
        return PortedSqueezing(step)
    return PortedPostprocessor(step) if type(step) in _POSTPROCESSORS else step


class PortedSqueezing(PreprocessorPyTorch):
    def __init__(self, inner: FeatureSqueezing) -> None:
        super().__init__(is_fitted=True, apply_predict=inner.apply_predict)
        self.inner = inner

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        low, high = (torch.tensor(bound, dtype=x.dtype, device=x.device) for bound in self.inner.clip_values)
        levels = 2**self.inner.bit_depth - 1
        return ((x - low) / (high - low) * levels).round() / levels * (high - low) + low, y


class PortedPostprocessor(TensorPostprocessor):
    def __init__(self, inner: postprocessor.Postprocessor) -> None:
        super().__init__(is_fitted=True, apply_predict=inner.apply_predict)
        self.inner = inner
        self.stream = RandomStream(None)

    def forward(self, scores: Tensor) -> Tensor:
        if scores.shape[1] == 1:
            # ART treats a single score in ways of its own.
            return scores.new_tensor(self.inner(scores.numpy(force=True)))
        return _POSTPROCESSORS[type(self.inner)](self.inner, scores, self.stream.generator(scores.device))


def _gaussian_noise(defence: postprocessor.GaussianNoise, scores: Tensor, generator: torch.Generator) -> Tensor:
    noisy = scores + defence.scale * torch.randn(scores.shape, generator=generator, device=scores.device)
    positive = noisy.clamp_min(0)
    return torch.where(sum_to_one(scores, _SUM_TOLERANCE), positive / positive.sum(1, keepdim=True), noisy)


def _high_confidence(defence: postprocessor.HighConfidence, scores: Tensor, generator: torch.Generator) -> Tensor:
    return scores.masked_fill(scores < defence.cutoff, 0)


def _reverse_sigmoid(defence: postprocessor.ReverseSigmoid, scores: Tensor, generator: torch.Generator) -> Tensor:
    clipped = scores.clamp(_LEAST_PROBABILITY, 1.0)
    change = defence.beta * ((defence.gamma * (clipped.log() - (1 - clipped).log())).sigmoid() - 0.5)
    changed = (scores - change).clamp(0.0, 1.0)
    return changed / changed.sum(1, keepdim=True)


def _rounded(defence: postprocessor.Rounded, scores: Tensor, generator: torch.Generator) -> Tensor:
    return (scores * 10.0**defence.decimals).round() / 10.0**defence.decimals


_POSTPROCESSORS: dict[type, Callable[[Any, Tensor, torch.Generator], Tensor]] = {
    postprocessor.GaussianNoise: _gaussian_noise,
    postprocessor.HighConfidence: _high_confidence,
    postprocessor.ReverseSigmoid: _reverse_sigmoid,
    postprocessor.Rounded: _rounded,
}
