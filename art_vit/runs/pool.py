"""Workers on Ray. Models and images travel through its object store, so the machines share no files."""

import copy
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

from art_vit.checks import import_extra
from art_vit.errors import UserError
from art_vit.opening import plug_ins
from art_vit.plurals import counted
from art_vit.runs.cluster import RayOptions, ray_session

# The arguments of one call of the pool's function.
Job = TypeVar("Job", bound=tuple[Any, ...])
_RESTARTS = 2
_CURE = "Every machine needs this version of art-vit, and whatever the model imports."


class WorkerDied(UserError):
    """A job's worker died, and was not to be started again or kept dying."""


class _Actor:
    """A process that keeps the models from one job to the next."""

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self._work: Callable[..., Any] | None = None

    def ready(self) -> None:
        pass

    def run(self, work: list[Any], job: tuple[Any, ...]) -> Any:
        """`work` is a reference inside a list, which Ray does not fetch for every call."""
        if self._work is None:
            self._work = import_extra("ray", "ray").get(work[0])
        # Arrays arrive as read-only views of the object store.
        return self._work(*copy.deepcopy(job))


class _Worker(NamedTuple):
    actor: Any
    node: str


class _Call(NamedTuple):
    """A `job` under way, or else a worker that is starting. `death` is how its predecessor died on that job."""

    worker: _Worker
    job: Any = None
    death: Exception | None = None


class Pool:
    """One worker for each GPU, or with no GPU, one for each machine.

    Ray starts a dead worker again and repeats its job. A worker is tied to its machine, so that it fails with the
    machine, and its job goes to another instead of waiting for a free place.

    :param repeats: Whether a job may be done again after its worker has died.
    """

    def __init__(self, ray: Any, options: RayOptions, repeats: bool) -> None:
        self._ray = ray
        self._repeats = repeats
        resources = ray.cluster_resources()
        self.on_gpu = "GPU" in resources if options.device is None else options.device.startswith("cuda")
        unit = "GPU" if self.on_gpu else "CPU"
        room = {node["NodeID"]: int(node["Resources"].get(unit, 0)) for node in ray.nodes() if node["Alive"]}
        places = [node for turn in range(max(room.values())) for node in room if room[node] > turn]
        self.count = options.workers or max(1, len(places if self.on_gpu else set(places)))
        if self.count > len(places):
            raise UserError(
                f"You asked for {counted(self.count, 'worker')}, but Ray has {counted(len(places), unit)}. Ask for "
                "fewer, or give Ray more."
            )
        self._places = places[: self.count]
        self._threads = max(1, min(torch.get_num_threads(), int(resources.get("CPU", 1)) // self.count))
        self._work: Any = None
        self._idle: list[_Worker] = []
        self._calls: dict[Any, _Call] = {}

    def start(self, work: Callable[..., Any]) -> None:
        """Start the workers. Each fetches `work`, with the models that it holds, once."""
        for module in plug_ins.users_modules():
            if sys.modules.get(module.__name__) is module:
                self._ray.cloudpickle.register_pickle_by_value(module)
        try:
            self._work = self._ray.put(work)
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(f"The model cannot be pickled for Ray's workers. Run it without Ray. {error}") from error
        for node in self._places:
            self._launch(node)

    def map(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Any]]:
        """Each job with its result, or with a `WorkerDied`, as they finish. Only one job is read ahead."""
        jobs = iter(jobs)
        waiting: deque[Job] = deque()
        error: Exception | None = None
        while True:
            if not waiting and (job := next(jobs, None)) is not None:
                waiting.append(job)
            if waiting and self._idle:
                call = _Call(self._idle.pop(), waiting.popleft())
                self._calls[call.worker.actor.run.remote([self._work], call.job)] = call
                continue
            if not waiting and all(call.job is None for call in self._calls.values()):
                return
            if not self._calls:
                raise UserError(f"None of Ray's workers is running. {_CURE} {error}") from error
            (done,), _ = self._ray.wait(list(self._calls))
            call = self._calls.pop(done)
            try:
                result = self._ray.get(done)
            except self._ray.exceptions.RayError as caught:
                error = caught
                self._ray.kill(call.worker.actor)
                if call.job is None:
                    continue
                if isinstance(caught, self._ray.exceptions.RayTaskError):
                    raise UserError(f"A worker of Ray could not do its job. {_CURE} {caught}") from caught
                if call.death is None:
                    # Whether a successor starts tells whether the job or the machine was at fault.
                    self._launch(call.worker.node, call.job, caught)
                elif self._repeats:
                    waiting.append(call.job)
                else:
                    yield call.job, _died(call.death)
            else:
                self._idle.append(call.worker)
                if call.job is not None:
                    yield call.job, result if call.death is None else _died(call.death)

    def close(self) -> None:
        """End the workers, which would otherwise hold their GPUs in a cluster that goes on."""
        for worker in [*self._idle, *(call.worker for call in self._calls.values())]:
            self._ray.kill(worker.actor)

    def _launch(self, node: str, job: Any = None, death: Exception | None = None) -> None:
        """A worker gets a job only once it is up, so one that waits for a busy machine holds nothing back."""
        actor = self._ray.remote(
            num_cpus=1,
            num_gpus=int(self.on_gpu),
            max_restarts=_RESTARTS if self._repeats else 0,
            max_task_retries=-1 if self._repeats else 0,
            scheduling_strategy=self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False),
        )(_Actor).remote(self._threads)
        self._calls[actor.ready.remote()] = _Call(_Worker(actor, node), job, death)


def _died(error: Exception) -> WorkerDied:
    return WorkerDied(f"A worker of Ray died, perhaps for lack of memory. Finished work is kept. {error}")


@contextmanager
def ray_pool(options: RayOptions, *, repeats: bool = True) -> Iterator[Pool]:
    """A pool on the cluster that `options` name. Call its `start` before `map`."""
    nb_cpus = None if options.workers is None else max(options.workers, torch.get_num_threads())
    with ray_session(options.address, nb_cpus, options.device) as ray:
        pool = Pool(ray, options, repeats)
        try:
            yield pool
        finally:
            pool.close()
