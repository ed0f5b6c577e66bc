"""What a model does with a few fixed images, and whether two such records are of one model."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor, nn

from art_vit.data import Dataset
from art_vit.data.streams import ImageStream
from art_vit.estimators import VisionClassifier
from art_vit.estimators.base import has_own_predict
from art_vit.estimators.gradients import differentiating
from art_vit.estimators.precision import full_precision
from art_vit.estimators.remote import RemoteError
from art_vit.estimators.repeatability import nb_probes
from art_vit.estimators.trial import any_images
from art_vit.estimators.views import Answers
from art_vit.randomness import seeded
from art_vit.runs.environment import hardware

Observation = dict[str, np.ndarray]
_MOST_OF_A_KIND = 16
_SKETCH_WIDTH = 16
_DRAWS = 16
_PERMUTATIONS = 50_000
# Shares of the largest score, of an image's gradient and of a weight tensor. Other machines round by far less.
_SCORE_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 0.1
_WEIGHT_TOLERANCE = 1e-5
_JITTER = 1e-6
_FAILED = -1e9


def probes_for(estimator: VisionClassifier, data: Dataset, indices: np.ndarray) -> np.ndarray:
    """Some of the user's images, and as many of noise, in 8 bits."""
    count = min(_MOST_OF_A_KIND, nb_probes(math.prod(estimator.input_shape)))
    real = ImageStream(data, estimator)[np.resize(indices, count)]
    return (np.stack([real, any_images(estimator, count).numpy(force=True)]) * 255).round().astype(np.uint8)


def observe(estimator: VisionClassifier, probes: np.ndarray) -> Observation:
    """`scores` has a row for each draw. `rounding` says how far the last bits of an image move its scores."""
    groups = torch.from_numpy(probes / np.float32(255)).to(estimator.device)
    # Off the grey levels, so that a model which starts to round its input shows it.
    groups[1] = groups[1] * 0.99 + 0.003

    def seen(function: Callable[[Tensor], Tensor], draw: int, scale: float = 1) -> np.ndarray:
        with seeded(0, "probes", draw), full_precision():
            return np.concatenate([_sketch_of(function, images * scale) for images in groups])

    def gradient(x: Tensor) -> Tensor:
        with differentiating():
            logits = estimator.logits(x.requires_grad_())
            return torch.autograd.grad(logits, x, _signs(logits.shape[1]).to(logits).expand_as(logits))[0]

    scores = Answers(estimator) if has_own_predict(estimator) else estimator.scores
    first = seen(scores, 0)
    second = seen(scores, 0)
    follows_seed = bool(_within_rounding(first, second, 0))
    draws = range(1, 1 if follows_seed and estimator.is_deterministic else _DRAWS)
    return {
        "scores": np.stack([first, *(seen(scores, draw) for draw in draws)]),
        "rounding": np.abs(seen(scores, 0, 1 - _JITTER) - first).max(1, keepdims=True),
        "gradients": seen(gradient, 0),
        "follows_seed": np.array(follows_seed),
        # One seed draws the same on every CPU, but not on every GPU.
        "generator": np.array("cpu" if estimator.device.type == "cpu" else hardware(estimator.device)),
    }


def behave_alike(before: Observation, now: Observation) -> bool:
    both = before, now
    are_steady = all(_within_rounding(each["scores"][:1], each["scores"], 0) for each in both)
    draw_alike = before["generator"] == now["generator"] and all(each["follows_seed"] for each in both)
    if not (are_steady or draw_alike):
        return _could_be_one_distribution(before["scores"], now["scores"])
    moved, size = (
        np.linalg.norm(each, axis=1) for each in (now["gradients"] - before["gradients"], before["gradients"])
    )
    # Rounding may switch a unit on or off, and with it the gradient of an image or two.
    same_gradients = np.mean(moved > _GRADIENT_TOLERANCE * np.maximum(size, 1e-3 * size.max())) <= 0.25
    return bool(same_gradients and _within_rounding(before["scores"][0], now["scores"][0], before["rounding"]))


def weight_sketch(module: nn.Module) -> np.ndarray:
    """For each tensor, a sum with fixed signs and the norm."""
    tensors = {**dict(module.named_buffers()), **module.state_dict()}.values()
    values = (_finite(each.detach().cpu().flatten()) for each in tensors if isinstance(each, Tensor))
    return np.array([[float(each @ _signs(len(each))), float(each.norm())] for each in values]).reshape(-1, 2)


def weigh_alike(before: np.ndarray, now: np.ndarray) -> bool:
    return before.shape == now.shape and bool((np.abs(now - before) <= _WEIGHT_TOLERANCE * before[:, 1:]).all())


def _within_rounding(before: np.ndarray, now: np.ndarray, rounding: Any) -> np.bool_:
    largest = np.abs(before[before != _FAILED]).max(initial=0)
    return (np.abs(now - before) <= _SCORE_TOLERANCE * largest + 4 * rounding).all()


def _could_be_one_distribution(before: np.ndarray, now: np.ndarray) -> bool:
    """False only if no regrouping of the draws sets them as far apart, by energy distance."""
    if len(before) != len(now):
        return False  # One of the two is not random.
    draws = np.concatenate([before, now]).reshape(2 * len(now), -1)
    distances = cdist(draws, draws)
    sides = np.repeat([1.0, -1.0], len(now))
    regrouped = np.random.default_rng(0).permuted(np.tile(sides, (_PERMUTATIONS, 1)), axis=1)
    # Where most draws are equal, rounding alone would set two machines apart.
    rounding = 0.1 * _SCORE_TOLERANCE * np.linalg.norm(draws[0][draws[0] != _FAILED]) * distances.size
    return bool(((regrouped @ distances) * regrouped).sum(1).min() <= sides @ distances @ sides + rounding)


def _sketch_of(function: Callable[[Tensor], Tensor], images: Tensor) -> np.ndarray:
    """Each image's result, folded to a few numbers. To fail on these images is a way of behaving too."""
    try:
        values = _finite(function(images).detach().cpu().flatten(1))
    except (torch.OutOfMemoryError, RemoteError):
        raise
    except Exception:
        return np.full((len(images), _SKETCH_WIDTH), _FAILED)
    values = nn.functional.pad(values * _signs(values.shape[1]), (0, -values.shape[1] % _SKETCH_WIDTH))
    return values.view(len(images), -1, _SKETCH_WIDTH).sum(1).numpy()


def _finite(values: Tensor) -> Tensor:
    """Masks and logits of minus infinity, or nearly, would hide all other values."""
    values = values.real.double()
    return values.where(values.abs() < 1e8, -1.0)


def _signs(count: int) -> Tensor:
    """They alternate at first, and then with no period. Unlike drawn ones, no library's upgrade changes them."""
    return 1 - 2 * ((torch.arange(count, dtype=torch.float64) * 0.6180339887498949).frac() >= 0.5).double()
