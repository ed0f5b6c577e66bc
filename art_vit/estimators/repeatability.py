"""Finding out, by watching a model answer, whether it draws random numbers."""

import functools
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType, FunctionType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from art_vit.estimators.precision import full_precision
from art_vit.models.switches import without_compiling
from art_vit.randomness import GENERATORS, GeneratorStates, apart_from_the_streams

# Small images are cheap, so more of them are asked about. The count is prime, so that no cycle of answers fits it.
_PROBE_VALUES = 2**17
_MOST_PROBES = 127
# How many attributes or items lie between a running function's variables and a generator that is still found.
_SEARCH_DEPTH = 3
_LARGEST_CONTAINER = 256
# Most calls of a pass go to these, and searching them is slow. What they draw shows in the global generators, or in a
# generator that one of their functions returns.
_NOT_SEARCHED = ("torch.", "timm.", "numpy.", "art_vit.", "contextlib", "weakref", "importlib", "tqdm.", "PIL.")

# The global generators belong to the whole process.
_one_watch = threading.RLock()


@functools.lru_cache(maxsize=1024)
def _role(kind: type) -> str | None:
    """What the search makes of a value of this type."""
    if issubclass(kind, random.SystemRandom | Tensor | np.ndarray | FunctionType):
        return None
    if issubclass(kind, GENERATORS):
        return "generator"
    if issubclass(kind, list | tuple | dict):
        return "container"
    return "object" if kind.__dictoffset__ and kind.__weakrefoffset__ else None


class DrawWatch:
    """Follows the global generators, and every other one that the running code can reach."""

    def __init__(self) -> None:
        self.states = GeneratorStates()
        self.took_entropy = False
        self.moved_a_generator = False
        # Weak, or the watch would keep the activations of every batch alive.
        self._searched: WeakValueDictionary[tuple[int, int], object] = WeakValueDictionary()

    @property
    def drew(self) -> bool:
        return self.took_entropy or self.moved_a_generator

    def on_event(self, frame: FrameType, event: str, value: object) -> None:
        if event == "call":
            if not frame.f_globals.get("__name__", "").startswith(_NOT_SEARCHED):
                named = map(frame.f_globals.get, frame.f_code.co_names)
                self._search([*frame.f_locals.values(), *named], _SEARCH_DEPTH)
        elif value is os.urandom:
            self.took_entropy = self.took_entropy or event == "c_call"
        elif event == "return":
            self._search([value], 0)

    def _search(self, values: list[Any], depth: int) -> None:
        for value in values:
            kind: type = type(value)
            role = _role(kind)
            if role == "generator":
                self.states.add(value)
            elif role is None or not depth:
                continue
            elif role == "container":
                if 0 < len(value) <= _LARGEST_CONTAINER:
                    self._search(list(value.values() if isinstance(value, dict) else value), depth - 1)
            elif (id(value), depth) not in self._searched:
                self._searched[id(value), depth] = value
                if len(vars(value)) <= _LARGEST_CONTAINER:
                    self._search([kind, *vars(value).values()], depth - 1)


@contextmanager
def watching_draws(undo: bool = True) -> Iterator[DrawWatch]:
    """Watch the block for random draws. With `undo`, the generators are afterwards as if it had not run."""
    with _one_watch, apart_from_the_streams() if undo else nullcontext(), ExitStack() as stack:
        stack.enter_context(without_compiling())
        watch = DrawWatch()
        # A profiler that is already running could not be put back. Repeated answers then stand alone.
        if sys.getprofile() is None:
            stack.callback(sys.setprofile, None)
            sys.setprofile(watch.on_event)
        try:
            yield watch
        finally:
            stack.close()
            watch.moved_a_generator = watch.states.have_moved()
            if undo and watch.moved_a_generator:
                watch.states.restore()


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
        with full_precision():
            # Entropy does not count in the first pass, where a library that is being imported may take some.
            with watching_draws() as watch:
                first = scores(x.clone())
            if watch.moved_a_generator:
                return False
            with watching_draws() as watch:
                second = scores(x.clone())
    except (ValueError, FloatingPointError, RuntimeError):
        return False  # Nothing is known of a model that refuses these images.
    return not watch.drew and torch.equal(first, second)
