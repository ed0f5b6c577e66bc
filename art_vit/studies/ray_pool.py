"""Shards on Ray. Models and images travel through its object store, so the machines share no files."""

import os
import sys
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch

from art_vit.checks import import_extra
from art_vit.errors import UserError
from art_vit.plurals import counted
from art_vit.studies import plug_ins
from art_vit.studies.deployed import is_url
from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.records import Outcome, Task
from art_vit.studies.targets import Targets
from art_vit.studies.validation import Materials
from art_vit.studies.worker import Worker

_ATTEMPTS = 3
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Despite its name, this is the switch that keeps every Ray process on 127.0.0.1, on Linux too.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def ray_session(address: str | None, nb_cpus: int | None = None, device: str | None = None) -> Iterator[Any]:
    """Join the cluster at `address`, or start a private one. That one sees no GPU but a numbered `device`."""
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        if address != "auto":
            raise UserError('This process is connected to Ray already. Pass ray_address="auto" to use that cluster.')
        yield ray
        return
    is_local = address is None or address.startswith(("127.", "localhost"))
    constants, node = (import_extra(f"ray._private.{name}", "ray") for name in ("ray_constants", "node"))
    with (
        mock.patch.dict(os.environ, {**_QUIET, **(_LOOPBACK if is_local else {}), **_only_gpu(device)}),
        mock.patch.object(constants, "ENABLE_RAY_CLUSTER", not is_local),
        # Even with the dashboard and usage statistics off, this server asks three clouds' metadata services who we are.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        try:
            if address is None:
                # Finding a TPU would start another metadata look-up.
                settings = {"include_dashboard": False, "num_cpus": nb_cpus, "resources": {"TPU": 0}}
                ray.init("local", logging_level="warning", **settings)
            else:
                ray.init(address, logging_level="warning")
            yield ray
        finally:
            ray.shutdown()


def _only_gpu(device: str | None) -> dict[str, str]:
    index = torch.device(device).index if device and device.startswith("cuda") else None
    if index is None:
        return {}
    # The index counts the GPUs that this process sees.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index].strip() if visible else str(index)}


class _RemoteWorker:
    def __init__(
        self, models: dict[str, Any], classes: Any, settings: dict[str, Any], device: str | None, threads: int
    ) -> None:
        import ray

        torch.set_num_threads(threads)
        targets = Targets(lambda name: ray.get(models[name]), settings.pop("precision"), device, classes.__getitem__)
        self._worker = Worker(targets, **settings)

    def ready(self) -> None:
        pass

    def compute(self, task: Task, x: np.ndarray) -> Outcome:
        # Arrays arrive as read-only views of the object store.
        return self._worker.compute(Task(task.cell, task.number, task.indices.copy(), task.labels.copy()), x.copy())


def compute_on_ray(
    materials: Materials,
    work: Iterator[tuple[Task, np.ndarray]],
    address: str | None,
    workers: int | None,
    device: str | None,
) -> Generator[tuple[Task, Outcome], None, None]:
    """Outcomes in the order in which they finish. Images are read only for the shards that are under way."""
    with ray_session(address, None if workers is None else max(workers, torch.get_num_threads()), device) as ray:
        resources = ray.cluster_resources()
        machines = sum(node["Alive"] for node in ray.nodes())
        gpus = 0 if device == "cpu" else int(resources.get("GPU", 0))
        cpus = int(resources.get("CPU", 1))
        count = workers or gpus or machines
        if count > (gpus or cpus):
            raise UserError(
                f"You asked for {counted(count, 'worker')}, but Ray has "
                f"{counted(gpus or cpus, 'GPU' if gpus else 'CPU')}. Ask for fewer, or give Ray more."
            )
        threads = max(1, min(torch.get_num_threads(), cpus // count))
        settings = materials.study.model_dump(include={"seed", "batch_size", "save", "precision"})
        actor = ray.remote(num_cpus=1, num_gpus=int(gpus > 0), scheduling_strategy="SPREAD")(_RemoteWorker)
        models = _shipped_models(ray, materials)
        arguments = models, ray.put(materials.targets.plug_ins), settings, "cuda" if gpus else device or "cpu", threads
        yield from _dispatch(ray, lambda: actor.remote(*arguments), count, work)


def _shipped_models(ray: Any, materials: Materials) -> dict[str, Any]:
    for module in plug_ins.users_modules():
        if sys.modules.get(module.__name__) is module:
            ray.cloudpickle.register_pickle_by_value(module)
    shipped = {}
    has_endpoints = any(is_url(section.source or "") for section in materials.sections.values())
    for name, model in materials.models.items():
        device = materials.targets.plain(name).device
        model.module.cpu()
        shipped[name] = ray.put(model)
        # Only attacks by a substitute or on an endpoint still compute here. Otherwise the GPU is left to its worker.
        if has_endpoints or any(PROTOCOLS[cell.kind].runs_here(cell.work) for cell in materials.draft):
            model.module.to(device)
    torch.cuda.empty_cache()
    return shipped


def _dispatch(
    ray: Any, start: Any, count: int, work: Iterator[tuple[Task, np.ndarray]]
) -> Iterator[tuple[Task, Outcome]]:
    """A worker gets a shard only once it is up, so one that waits for a lost machine holds nothing back."""
    calls: dict[Any, tuple[Any, Any]] = {}
    idle: list[Any] = []
    again: deque[tuple[Task, np.ndarray, int]] = deque()
    failed_starts = 0

    def launch() -> None:
        worker = start()
        calls[worker.ready.remote()] = worker, None

    for _ in range(count):
        launch()
    while True:
        if not again and (fresh := next(work, None)):
            again.append((*fresh, 1))
        if again and idle:
            worker = idle.pop()
            job = again.popleft()
            calls[worker.compute.remote(*job[:2])] = worker, job
            continue
        if not again and all(job is None for _, job in calls.values()):
            return
        call = ray.wait(list(calls))[0][0]
        worker, job = calls.pop(call)
        try:
            outcome = ray.get(call)
        except ray.exceptions.RayError as error:
            ray.kill(worker)
            launch()
            failed_starts += job is None
            if failed_starts >= _ATTEMPTS * count:
                raise OSError(f"Ray's workers do not start. Is art-vit installed on every machine? {error}") from error
            if job is not None and job[2] < _ATTEMPTS:
                again.appendleft((job[0], job[1], job[2] + 1))
            elif job is not None:
                yield job[0], Outcome.failure(error)
            continue
        idle.append(worker)
        if job is not None:
            failed_starts = 0
            yield job[0], outcome
