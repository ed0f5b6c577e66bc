"""Whether a model draws random numbers, from repeated passes and from the states of the generators."""

import gc
import random
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from art_vit.estimators.precision import full_precision
from art_vit.models.switches import without_compiling
from art_vit.randomness import GENERATORS, GeneratorStates, apart_from_the_streams

# Small images are cheap, so more of them are asked about. The count is prime, so that no cycle of answers fits it.
_PROBE_VALUES = 2**17
_MOST_PROBES = 127
_REGROUPINGS = 50_000
_LARGEST_CONTAINER = 256
_MOST_SEARCHED = 20_000
# Their code draws only from the global generators, or from one that an object holds.
_LIBRARIES = {"art", "art_vit", "builtins", "numpy", "PIL", "timm", "torch", "torchvision", "transformers"}

# The global generators belong to the whole process.
_one_watch = threading.RLock()


def _generators_of(model: object) -> Iterator[Any]:
    """The generators that a model holds, or that its author's functions name."""
    found = [model]
    seen = {id(model)}
    for value in found:
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            yield value
        elif len(found) < _MOST_SEARCHED:
            parts = {id(part): part for part in _parts(value) if id(part) not in seen and not _is_plain(part)}
            seen |= parts.keys()
            found += parts.values()


def _is_plain(value: object) -> bool:
    is_empty = type(value) in (dict, OrderedDict) and not value
    return is_empty or issubclass(type(value), (str, int, float, Tensor, np.ndarray, ModuleType))


def _parts(value: Any) -> list[object]:
    if isinstance(value, list | tuple | dict):
        return [] if len(value) > _LARGEST_CONTAINER else list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, MethodType | BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType | type):
        if str(value.__module__).partition(".")[0] in _LIBRARIES:
            return []
        if isinstance(value, type):
            return [*vars(value).values(), *value.__bases__]
        closure = gc.get_referents(*(value.__closure__ or ()))
        return [*closure, value.__defaults__, *map(value.__globals__.get, value.__code__.co_names)]
    return [type(value), *vars(value).values()] if type(value).__dictoffset__ else []


@dataclass
class DrawWatch:
    drew: bool = False


@contextmanager
def watching_draws(model: object = None) -> Iterator[DrawWatch]:
    """Tell whether the block moves a global generator, a private stream, or a generator of `model`.

    Afterwards they are all as if it had not run. Fresh entropy moves none, and shows only in repeated passes.
    """
    with _one_watch, apart_from_the_streams() as streams, without_compiling():
        states = GeneratorStates()
        for generator in _generators_of(model):
            states.add(generator)
        watch = DrawWatch()
        try:
            yield watch
        finally:
            watch.drew = streams.have_moved()
            if states.have_moved():
                watch.drew = True
                states.restore()


def nb_probes(values_per_image: int) -> int:
    return min(_MOST_PROBES, max(2, _PROBE_VALUES // values_per_image))


def probe_images(shape: tuple[int, ...], low: Tensor, high: Tensor, count: int) -> Tensor:
    """Fixed images of noise, from dark to bright, and from faint to full contrast."""
    generator = np.random.default_rng(0)
    each = (count, *[1] * len(shape))
    brightness = (np.arange(count).reshape(each) + 0.5) / count
    contrast = generator.uniform(0.05, 1, each)
    images = (1 - contrast) * brightness + contrast * generator.random((count, *shape))
    low = low.nan_to_num(neginf=0)
    high = high.nan_to_num(posinf=1)
    return low + (high - low) * torch.from_numpy(images.astype(np.float32)).to(low.device)


def repeats_itself(scores: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Whether two passes over `x` move no generator and give the very same scores."""
    try:
        with full_precision(), watching_draws(scores) as watch:
            repeats = torch.equal(scores(x.clone()), scores(x.clone()))
    except (ValueError, FloatingPointError, RuntimeError):
        return False  # Nothing is known of a model that refuses these images.
    return repeats and not watch.drew


def are_drawn_alike(first: np.ndarray, second: np.ndarray, rounding: float) -> bool:
    """Whether two sets of draws (draws, images, scores) could be one model's: a permutation test of energy distance.

    It fails only if no regrouping sets the draws as far apart. They are regrouped whole, since images may share one.

    :param rounding: Answers that lie no further apart count as equal.
    """
    draws = np.concatenate([first, second])
    distances = np.zeros((len(draws), len(draws)))
    for of_image in draws.swapaxes(0, 1):
        own = np.maximum(cdist(of_image, of_image) - rounding, 0)
        distances += own / (own.mean() or 1)
    sides = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)])
    regrouped = np.random.default_rng(0).permuted(np.tile(sides, (_REGROUPINGS, 1)), axis=1)
    return bool(((regrouped @ distances) * regrouped).sum(1).min() <= sides @ distances @ sides + 1e-9)
