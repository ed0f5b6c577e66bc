"""Joining a Ray cluster, or starting a private one that stays on this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from art_vit.checks import check_count, import_extra
from art_vit.errors import UserError

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Despite its name, this is the switch that keeps every Ray process on 127.0.0.1, on Linux too.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True)
class RayOptions:
    """The arguments `ray`, `ray_address` and `workers`, and the device that the workers are to use.

    :param device: None for a GPU if the cluster has any.
    """

    starts_ray: bool = False
    address: str | None = None
    workers: int | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        if self.workers is not None:
            check_count("workers", self.workers)
        if self.is_on:
            import_extra("ray", "ray")
        elif self.workers is not None:
            raise UserError("`workers` counts Ray's workers, but Ray is not in use. Add --ray or --ray-address.")
        if self.address is not None and (self.device or "").startswith("cuda:"):
            raise UserError(
                f"A Ray cluster hands out its own GPUs, so the device cannot be {self.device}. Give the device as "
                "`cuda`, or use --ray to run on this machine."
            )

    @property
    def is_on(self) -> bool:
        return self.starts_ray or self.address is not None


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
    with discreet_ray(on_loopback=is_local), mock.patch.dict(os.environ, _only_gpu(device)):
        try:
            if address is None:
                # Finding a TPU would start another metadata look-up.
                settings = {"include_dashboard": False, "num_cpus": nb_cpus, "resources": {"TPU": 0}}
                ray.init("local", logging_level="warning", **settings)
            else:
                _join(ray, address)
            yield ray
        finally:
            ray.shutdown()


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, logging_level="warning")
    except (ValueError, ConnectionError) as error:
        raise UserError(f"No Ray cluster can be joined at {address!r}. Give it as HOST:PORT. {error}") from error


@contextmanager
def discreet_ray(*, on_loopback: bool) -> Iterator[None]:
    """A Ray node that starts inside the block contacts nothing but its cluster. Ray has no settings for this."""
    constants = import_extra("ray._private.ray_constants", "ray")
    node = import_extra("ray._private.node", "ray")
    with (
        mock.patch.dict(os.environ, _QUIET | _LOOPBACK if on_loopback else _QUIET),
        # Ray has read that switch already, when it was imported.
        mock.patch.object(constants, "ENABLE_RAY_CLUSTER", not on_loopback),
        # Even with the dashboard and usage statistics off, this server asks three clouds' metadata services who we are.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield


def _only_gpu(device: str | None) -> dict[str, str]:
    index = torch.device(device).index if device and device.startswith("cuda") else None
    if index is None:
        return {}
    # The index counts the GPUs that this process sees.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index].strip() if visible else str(index)}
