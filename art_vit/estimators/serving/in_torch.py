"""The defences that run in NumPy, once more in torch, so that a graph can hold them. Nothing branches on values."""

from collections.abc import Callable
from typing import Any

import torch
from art.defences import postprocessor
from art.defences.preprocessor import FeatureSqueezing
from torch import Tensor

from art_vit.defences.aaa import AAA, mirror_margin
from art_vit.defences.foreign import ClassLabels, OnProbabilities

InTorch = Callable[[Any, Tensor, torch.Generator], Tensor]


def in_torch(defence: object) -> InTorch | None:
    """A subclass may do something else, so it has none."""
    if type(defence) is OnProbabilities and in_torch(defence.inner) is None:
        return None
    return _BY_CLASS.get(type(defence))


def _is_largest(scores: Tensor) -> Tensor:
    return torch.arange(scores.shape[1], device=scores.device) == scores.argmax(1, keepdim=True)


def _all_probabilities(scores: Tensor, tolerance: float) -> Tensor:
    return (scores >= 0).all() & ((scores.sum(1) - 1).abs() <= tolerance).all()


def _aaa(defence: AAA, scores: Tensor, generator: torch.Generator) -> Tensor:
    top = scores.amax(1, keepdim=True)
    is_top = _is_largest(scores)
    others = (scores - top).masked_fill(is_top, -torch.inf)
    is_second = _is_largest(others)
    second = -mirror_margin(-others.amax(1, keepdim=True), defence.period).clamp_min(1e-4)
    rest = others.masked_fill(is_second, -torch.inf)
    if scores.shape[1] > 2:
        wanted_odds = (others / defence.temperature).logsumexp(1, keepdim=True)
        missing_odds = second + ((wanted_odds - second).clamp_max(80).exp() - 1).clamp_min(1e-3).log()
        shift = missing_odds - rest.logsumexp(1, keepdim=True)
        rest = rest + torch.minimum(shift, second - rest.amax(1, keepdim=True) - 1e-4)
    return torch.where(is_top, scores, top + torch.where(is_second, second, rest))


def _gaussian_noise(defence: postprocessor.GaussianNoise, scores: Tensor, generator: torch.Generator) -> Tensor:
    noisy = scores + defence.scale * torch.randn(scores.shape, generator=generator, device=scores.device)
    positive = noisy.clamp_min(0)
    return torch.where(_all_probabilities(scores, 1e-3), positive / positive.sum(1, keepdim=True), noisy)


def _on_probabilities(defence: OnProbabilities, scores: Tensor, generator: torch.Generator) -> Tensor:
    probabilities = torch.where(_all_probabilities(scores, 1e-2), scores, scores.softmax(1))
    inner = in_torch(defence.inner)
    assert inner is not None
    return inner(defence.inner, probabilities, generator)


def _reverse_sigmoid(defence: postprocessor.ReverseSigmoid, scores: Tensor, generator: torch.Generator) -> Tensor:
    clipped = scores.clamp(1e-9, 1.0)
    change = defence.beta * ((defence.gamma * (clipped.log() - (1 - clipped).log())).sigmoid() - 0.5)
    changed = (scores - change).clamp(0.0, 1.0)
    return changed / changed.sum(1, keepdim=True)


def _rounded(defence: postprocessor.Rounded, scores: Tensor, generator: torch.Generator) -> Tensor:
    return (scores * 10.0**defence.decimals).round() / 10.0**defence.decimals


def _feature_squeezing(defence: FeatureSqueezing, x: Tensor, generator: torch.Generator) -> Tensor:
    low, high = (torch.tensor(bound, dtype=x.dtype, device=x.device) for bound in defence.clip_values)
    levels = 2**defence.bit_depth - 1
    return ((x - low) / (high - low) * levels).round() / levels * (high - low) + low


_BY_CLASS: dict[type, InTorch] = {
    AAA: _aaa,
    ClassLabels: lambda defence, scores, generator: _is_largest(scores).to(scores.dtype),
    FeatureSqueezing: _feature_squeezing,
    OnProbabilities: _on_probabilities,
    postprocessor.GaussianNoise: _gaussian_noise,
    postprocessor.HighConfidence: lambda defence, scores, generator: scores.masked_fill(scores < defence.cutoff, 0),
    postprocessor.ReverseSigmoid: _reverse_sigmoid,
    postprocessor.Rounded: _rounded,
}
