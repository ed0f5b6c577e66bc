"""Whether the work in a folder was done on this very model: by what can be read of it, and by what it does."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from art_vit.estimators import Ensemble, OnnxClassifier
from art_vit.estimators.consistency import InconsistentModelError
from art_vit.estimators.gradients import differentiating
from art_vit.estimators.inputs import clip_bounds
from art_vit.estimators.interface import Classifier
from art_vit.estimators.meter import LimitReachedError
from art_vit.estimators.precision import full_precision
from art_vit.estimators.remote import RemoteError
from art_vit.estimators.repeatability import are_drawn_alike, nb_probes, probe_images
from art_vit.estimators.views import Answers, as_tensor_classifier
from art_vit.estimators.wrappers import ProvingClassifier
from art_vit.models.digests import digest_of, flat_values
from art_vit.randomness import seeded
from art_vit.runs.environment import hardware

Record = dict[str, np.ndarray]
_MOST_OF_A_KIND = 16
_SKETCH_WIDTH = 16
_DRAWS = 16
# Shares of the largest score, of an image's gradient and of a weight tensor. Other machines round by far less.
_SCORE_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 0.1
_WEIGHT_TOLERANCE = 1e-5
_JITTER = 1e-6
_FAILED = -1e9
# The share of the answers that all stored draws agreed on, and that a new draw may contradict.
_SURPRISES_IF_RANDOM = 0.2
_SURPRISES_BY_ROUNDING = 0.02
_FEW_SURPRISES = 3


def can_be_hashed(estimator: Classifier) -> bool:
    """Whether `contents_of` covers the weights. An endpoint or a function may change unseen."""
    return Answers(estimator).can_be_watched or isinstance(estimator, OnnxClassifier)


def contents_of(estimator: Any) -> Iterator[object]:
    """What can be read off the estimator, for a digest. Of an endpoint, that is its address and its options."""
    yield type(estimator).__name__, estimator.input_shape, estimator.nb_classes, getattr(estimator, "identity", None)
    steps = [*getattr(estimator, "preprocessing_operations", []), *(estimator.postprocessing_defences or [])]
    for step in [*steps, *getattr(estimator, "defences", [])]:
        settings = {name: getattr(step, name, None) for name in getattr(step, "params", [])}
        yield type(step).__name__, re.sub(r" at 0x[0-9a-f]+", "", repr((step, settings)))
    if isinstance(estimator, Ensemble):
        yield estimator.rule, [list(contents_of(member)) for member in estimator.members]
    elif isinstance(estimator, ProvingClassifier):
        yield list(contents_of(estimator.estimator))
    elif isinstance(getattr(estimator, "model", None), nn.Module):
        yield digest_of(estimator.model.state_dict()), getattr(estimator, "precision", None)


def nb_images_to_record(estimator: Classifier) -> int:
    return min(_MOST_OF_A_KIND, nb_probes(math.prod(estimator.input_shape)))


def record_of(estimator: Classifier, x: np.ndarray, is_steady: bool = False) -> Record:
    """What the model does with a few of the user's images, and with as many of noise.

    :param is_steady: The model is a black box that was seen to repeat its scores, so one draw is enough.
    """
    noise = probe_images(tuple(estimator.input_shape), *clip_bounds(estimator, torch.device("cpu")), len(x))
    probes = np.stack([x, noise.numpy()])
    return {"probes": probes, **_behaviour(estimator, probes, is_steady)}


def behaves_as_recorded(estimator: Classifier, record: Record) -> bool:
    """Whether the model gives the scores and gradients of `record`, or if random, draws that could be among them."""
    is_steady = len(record["scores"]) == 1 and not Answers(estimator).can_be_watched
    probes = record["probes"]
    # Earlier releases stored grey levels.
    probes = probes / np.float32(255) if probes.dtype == np.uint8 else probes
    return _behave_alike(record, _behaviour(estimator, probes, is_steady))


def repeats_its_answers(answers: np.ndarray, classes: np.ndarray, shares: np.ndarray, is_random: bool) -> bool:
    """Whether new answers fit stored ones, of which `shares` were each image's entry in `classes`."""
    surprises = np.count_nonzero(np.abs((answers == classes) - shares) == 1)
    if is_random:
        return bool(surprises <= max(_FEW_SURPRISES, _SURPRISES_IF_RANDOM * len(answers)))
    return bool(surprises <= _SURPRISES_BY_ROUNDING * len(answers))


def _behaviour(estimator: Classifier, probes: np.ndarray, is_steady: bool) -> Record:
    """`scores` has a row for each draw. `rounding` says how far the last bits of an image move its scores."""
    answers = Answers(estimator)
    groups = torch.tensor(probes, dtype=torch.float32, device=answers.device)
    # Off the grey levels, so that a model which starts to round its input shows it.
    groups[1] = groups[1] * 0.99 + 0.003

    def seen(function: Callable[[Tensor], Tensor], draw: int, scale: float = 1) -> np.ndarray:
        with seeded(0, "probes", draw), full_precision():
            return np.concatenate([_sketch_of(function, images * scale) for images in groups])

    def gradient(x: Tensor) -> Tensor:
        with differentiating():
            logits = as_tensor_classifier(estimator).logits(x.requires_grad_())
            return torch.autograd.grad(logits, x, _signs(logits.shape[1]).to(logits).expand_as(logits))[0]

    first = seen(answers, 0)
    second = seen(answers, 0)
    follows_seed = bool(_within_rounding(first, second, 0))
    draws = range(1, 1 if follows_seed and (is_steady or answers.is_deterministic) else _DRAWS)
    return {
        "scores": np.stack([first, *(seen(answers, draw) for draw in draws)]),
        "rounding": np.abs(seen(answers, 0, 1 - _JITTER) - first).max(1, keepdims=True),
        "gradients": seen(gradient, 0),
        "follows_seed": np.array(follows_seed),
        # One seed draws the same on every CPU, but not on every GPU.
        "generator": np.array("cpu" if answers.device.type == "cpu" else hardware(answers.device)),
    }


def _behave_alike(before: Record, now: Record) -> bool:
    both = before, now
    are_steady = all(_within_rounding(each["scores"][:1], each["scores"], 0) for each in both)
    draw_alike = before["generator"] == now["generator"] and all(each["follows_seed"] for each in both)
    if not (are_steady or draw_alike):
        is_random_in_both = len(before["scores"]) == len(now["scores"])
        return is_random_in_both and are_drawn_alike(before["scores"], now["scores"], _tolerance(before["scores"]))
    moved, size = (
        np.linalg.norm(each, axis=1) for each in (now["gradients"] - before["gradients"], before["gradients"])
    )
    # Rounding may switch a unit on or off, and with it the gradient of an image or two.
    same_gradients = np.mean(moved > _GRADIENT_TOLERANCE * np.maximum(size, 1e-3 * size.max())) <= 0.25
    return bool(same_gradients and _within_rounding(before["scores"][0], now["scores"][0], before["rounding"]))


def weight_sketch(module: nn.Module) -> np.ndarray:
    """For each tensor, a sum with fixed signs and the norm."""
    tensors = {**dict(module.named_buffers()), **module.state_dict()}.values()
    values = (_finite(flat_values(each)) for each in tensors if isinstance(each, Tensor))
    return np.array([[float(each @ _signs(len(each))), float(each.norm())] for each in values]).reshape(-1, 2)


def weigh_alike(before: np.ndarray, now: np.ndarray) -> bool:
    return before.shape == now.shape and bool((np.abs(now - before) <= _WEIGHT_TOLERANCE * before[:, 1:]).all())


def _within_rounding(before: np.ndarray, now: np.ndarray, rounding: Any) -> np.bool_:
    return (np.abs(now - before) <= _tolerance(before) + 4 * rounding).all()


def _tolerance(scores: np.ndarray) -> float:
    return _SCORE_TOLERANCE * np.abs(scores[scores != _FAILED]).max(initial=0)


def _sketch_of(function: Callable[[Tensor], Tensor], images: Tensor) -> np.ndarray:
    """Each image's result, folded to a few numbers. To fail on these images is a way of behaving too."""
    try:
        values = _finite(function(images).detach().cpu().flatten(1))
    except (torch.OutOfMemoryError, RemoteError, InconsistentModelError, LimitReachedError):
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
