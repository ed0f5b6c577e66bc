"""Running shards, here or on Ray, inside what is left of the limits."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from art_vit.assessment.cascade import Cascade
from art_vit.assessment.journal import RESULT, Arrays, Steps
from art_vit.assessment.lineups import Setup
from art_vit.errors import UserError
from art_vit.estimators import RemoteClassifier
from art_vit.estimators.meter import LimitReachedError, Meter
from art_vit.estimators.remote import CallLimitError
from art_vit.estimators.views import Answers
from art_vit.plurals import counted
from art_vit.runs.cluster import ray_session
from art_vit.studies import plug_ins


class Shard(NamedTuple):
    """`start` is the place of its first image in the seeded order."""

    start: int
    x: np.ndarray
    labels: np.ndarray
    steps: Steps


@dataclass
class Spending:
    """One start's limits. An endpoint counts its own calls. For any other model, a call is a pass."""

    meter: Meter
    endpoint: RemoteClassifier | None

    @property
    def left(self) -> np.ndarray:
        """Calls and seconds."""
        calls = self.meter.max_passes - self.meter.passes
        endpoint = self.endpoint
        if endpoint is not None and endpoint.max_calls is not None:
            calls = endpoint.max_calls - endpoint.calls
        return np.maximum(0.0, [calls, self.meter.deadline - time.monotonic()])

    @property
    def so_far(self) -> np.ndarray:
        return np.array([self.meter.passes if self.endpoint is None else self.endpoint.calls, time.monotonic()])


@contextmanager
def spending_on(estimator: Any, max_calls: int | None) -> Iterator[Spending]:
    endpoint = estimator if isinstance(estimator, RemoteClassifier) else None
    meter = Meter(math.inf if max_calls is None or endpoint else max_calls)
    with meter.running(), ExitStack() as stack:
        if endpoint is not None and max_calls is not None:
            own = endpoint.max_calls
            stack.callback(setattr, endpoint, "max_calls", own)
            endpoint.max_calls = min(endpoint.calls + max_calls, sys.maxsize if own is None else own)
        yield Spending(meter, endpoint)


def limit_behind(error: BaseException) -> str | None:
    return (
        str(error) if isinstance(error, LimitReachedError) else "calls" if isinstance(error, CallLimitError) else None
    )


class Here:
    count = 1

    def __init__(self, setup: Setup, spending: Spending) -> None:
        self._setup = setup
        self._spending = spending

    def run(self, shards: list[Shard]) -> Iterator[Arrays]:
        """The shards' records in their order. The first that is not finished raises its error."""
        for shard in shards:
            yield Cascade(self._setup, shard.x, shard.labels, shard.start, shard.steps, self._spending.meter).run()


class _Report(NamedTuple):
    steps: dict[str, Arrays]
    error: Exception | None
    passes: int
    calls: tuple[int, int]


def _work(setup: Setup, shard: Shard, max_passes: float, seconds: float, threads: int) -> _Report:
    torch.set_num_threads(threads)
    meter = Meter(max_passes, time.monotonic() + seconds)
    error = None
    try:
        with meter.running():
            # Arrays arrive as read-only views of the object store.
            Cascade(setup, shard.x.copy(), shard.labels.copy(), shard.start, shard.steps, meter).run()
    except Exception as caught:
        error = caught
    calls = getattr(setup.estimator, "calls", 0), getattr(setup.estimator, "failed_calls", 0)
    return _Report(shard.steps.entries, error, meter.passes, calls)


class OnRay(Here):
    """A wave of shards runs at once, and each gets an equal part of the calls that are left."""

    def __init__(self, setup: Setup, spending: Spending, ray: Any, workers: int | None) -> None:
        super().__init__(setup, spending)
        self._ray = ray
        resources = ray.cluster_resources()
        device = Answers(setup.estimator).device
        if device.type == "cuda" and device.index:
            raise UserError("Ray gives each worker one GPU, as cuda:0. Choose the GPUs with CUDA_VISIBLE_DEVICES.")
        self._on_gpu = device.type == "cuda"
        cpus = int(resources.get("CPU", 1))
        most = int(resources.get("GPU", 0)) if self._on_gpu else cpus
        self.count = workers or (most if self._on_gpu else sum(node["Alive"] for node in ray.nodes()))
        if not 0 < self.count <= most:
            raise UserError(
                f"You asked for {counted(self.count, 'worker')}, but Ray has "
                f"{counted(most, 'GPU' if self._on_gpu else 'CPU')}. Ask for fewer, or give Ray more."
            )
        self._threads = max(1, min(torch.get_num_threads(), cpus // self.count))
        for module in plug_ins.users_modules():
            if sys.modules.get(module.__name__) is module:
                ray.cloudpickle.register_pickle_by_value(module)

    def run(self, shards: list[Shard]) -> Iterator[Arrays]:
        if pending := [shard for shard in shards if shard.steps.get(RESULT) is None]:
            errors = dict(zip((shard.start for shard in pending), self._wave(pending), strict=True))
        for shard in shards:
            if (result := shard.steps.get(RESULT)) is None:
                raise errors[shard.start] or OSError(
                    "The result that a worker saved for a group of images could not be read back."
                )
            yield result

    def _wave(self, shards: list[Shard]) -> list[Exception | None]:
        ray = self._ray
        endpoint = self._spending.endpoint
        (calls, seconds) = self._spending.left
        part = int(min(calls, sys.maxsize) // len(shards))
        if not part:
            raise LimitReachedError("calls")
        # Nobody knows what a worker that died has spent, so under a limit it is not started again.
        task = ray.remote(num_gpus=int(self._on_gpu), max_retries=2 * math.isinf(calls), scheduling_strategy="SPREAD")
        work = task(_work)
        started = []
        for shard in shards:
            setup = replace(self._setup, **({"estimator": endpoint.share(part, len(shards))} if endpoint else {}))
            limits = math.inf if endpoint else part, seconds, self._threads
            started.append(work.remote(setup, shard._replace(steps=shard.steps.in_memory()), *limits))
        return [self._collected(shard, call, part) for shard, call in zip(shards, started, strict=True)]

    def _collected(self, shard: Shard, call: Any, part: int) -> Exception | None:
        try:
            report: _Report = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            return OSError(f"A worker of Ray failed. Is art-vit installed on every machine? {error}")
        self._spending.meter.passes += report.passes
        if self._spending.endpoint is not None:
            self._spending.endpoint.take_back(part, *report.calls)
        for name, arrays in report.steps.items():
            shard.steps.put(name, arrays)
        return report.error


@contextmanager
def workers_for(
    setup: Setup, spending: Spending, on_ray: bool, address: str | None, count: int | None
) -> Iterator[Here]:
    if not on_ray:
        yield Here(setup, spending)
        return
    with ray_session(address, None if count is None else max(count, torch.get_num_threads())) as ray:
        yield OnRay(setup, spending, ray, count)
