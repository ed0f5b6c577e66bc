"""Counting the images that go through models, and stopping at a limit, however deep inside an attack."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import numpy as np

from art_vit.models.switches import holding

Predict = Callable[[np.ndarray], np.ndarray]


class LimitReachedError(Exception):
    """No `RuntimeError`, so that code which forgives a model's own errors cannot take it for one."""

    def __init__(self, limit: Literal["calls", "minutes"]) -> None:
        super().__init__(limit)
        self.limit = limit


@dataclass
class Meter:
    """A pass is one image through one model.

    :param deadline: On the clock of `time.monotonic`.
    :param relay: Stands between a black box and whoever asks it, as `relay(predict, x)`.
    """

    max_passes: float = math.inf
    deadline: float = math.inf
    passes: int = 0
    relay: Callable[[Predict, np.ndarray], np.ndarray] | None = None
    on_count: Callable[[int], object] | None = None

    def running(self) -> AbstractContextManager[None]:
        return holding(_meter, self)


_meter: ContextVar[Meter | None] = ContextVar("art_vit_meter", default=None)


def count_passes(count: int) -> None:
    """Call this before the passes are made."""
    if (meter := _meter.get()) is None:
        return
    if meter.passes + count > meter.max_passes:
        raise LimitReachedError("calls")
    if time.monotonic() > meter.deadline:
        raise LimitReachedError("minutes")
    meter.passes += count
    if meter.on_count is not None:
        meter.on_count(meter.passes)


def counted_call(predict: Predict, x: np.ndarray) -> np.ndarray:
    """Ask a black box, and count one pass for each image."""
    count_passes(len(x))
    # It may be one of our own models inside, whose passes would count a second time.
    with Meter().running():
        return predict(x)


def relayed(predict: Predict, x: np.ndarray) -> np.ndarray:
    """Ask through the running meter's relay, if it has one."""
    meter = _meter.get()
    return predict(x) if meter is None or meter.relay is None else meter.relay(predict, x)
