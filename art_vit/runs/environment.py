"""The software and hardware that a result came from."""

import functools
import platform
from importlib import metadata

import torch

from art_vit.plurals import counted

_PACKAGES = ("art-vit", "adversarial-robustness-toolbox", "torch", "timm", "torchattacks", "numpy", "pillow")


@functools.cache
def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"CPU ({name}), {counted(torch.get_num_threads(), 'thread')}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
