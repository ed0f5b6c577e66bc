"""On a CPU, a large model runs faster on a few images at a time.

Their activations stay in the cache, and are small enough for the allocator to reuse, where it would hand a whole
batch's back to the system after every layer. The size follows from the model and the CPU, not a clock, so runs repeat.
"""

import ctypes
import functools
import math
import os
import platform
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode

from art_vit.estimators.precision import cpu_has_bfloat16
from art_vit.models.twin import Mode, has_hooks, held_in_mode
from art_vit.randomness import seeded

# For each thread, in the widest layer. Small chunks were fastest on CPUs with bfloat16, but a fifth slower on an older
# one, where each call costs more than the cache saves.
_CHUNK_BYTES = {"with bfloat16": 2_500_000, "older": 10_000_000}
# glibc can be told to reuse blocks up to the first size. It then keeps up to the second of freed memory.
_LARGEST_REUSED = 32 << 20
_MOST_KEPT = 1 << 30
_LEAST_WEIGHTS = 1_000_000
_LEAST_IMAGE_VALUES = 3 * 96 * 96
_LIBRARIES = ("torch.nn.", "timm.", "torchvision.", "transformers.", "art_vit.models.")


class _WidestOutput(TorchFunctionMode):
    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self._weights = {weight.untyped_storage().data_ptr() for weight in weights}
        self.nb_values = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is Tensor and result.untyped_storage().data_ptr() not in self._weights:
            self.nb_values = max(self.nb_values, result.numel())
        return result


class Chunks:
    """Decides how many images of a batch go through `plain` at a time."""

    def __init__(self, plain: nn.Module) -> None:
        self._plain = plain
        self._modules = list(plain.modules())
        self._has_many_weights = sum(weight.numel() for weight in plain.parameters()) >= _LEAST_WEIGHTS
        self._keeps_images_apart = all(map(_keeps_images_apart, self._modules))
        self._widest: dict[torch.Size, int] = {}

    def is_large(self, image_shape: tuple[int, ...]) -> bool:
        """Whether arithmetic, and not Python, takes the time of a pass."""
        return self._has_many_weights and math.prod(image_shape) >= _LEAST_IMAGE_VALUES

    def allow_shortcuts(self, x: Tensor) -> bool:
        """Only on a model whose insides are known, and that nobody is watching or tracing."""
        if type(x) is not Tensor or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return False
        if not self._keeps_images_apart:
            return False
        return not torch_module._global_forward_hooks and not any(map(has_hooks, self._modules[1:]))

    def size(self, x: Tensor, dtype: torch.dtype) -> int:
        if len(x) < 2:
            return len(x)
        if x.shape[1:] not in self._widest:
            self._widest[x.shape[1:]] = self._widest_output(x[:1])
        _reuse_freed_memory()
        threads = torch.get_num_threads()
        image_bytes = self._widest[x.shape[1:]] * dtype.itemsize
        wanted = _CHUNK_BYTES["with bfloat16" if cpu_has_bfloat16() else "older"]
        return max(1, min(wanted, _LARGEST_REUSED // threads) // image_bytes) * threads

    @torch.no_grad()
    def _widest_output(self, image: Tensor) -> int:
        weights = list(self._plain.parameters())
        # A hook that counts queries should not see this pass, but one that changes the input must.
        run = self._plain if self._plain._forward_pre_hooks else self._plain.forward
        with seeded(0, "chunk size"), held_in_mode(self._modules, Mode()), _WidestOutput(weights) as watch:
            run(image.to(weights[0], copy=True))
        return watch.nb_values


@functools.cache
def _reuse_freed_memory() -> None:
    """Getting the same pages back from the system in every layer took a fifth of a pass. A user's own setting stays."""
    is_tuned = any(name.startswith(("MALLOC_TRIM_", "MALLOC_MMAP_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        trim_threshold = -1
        mmap_threshold = -3
        if mallopt(mmap_threshold, _LARGEST_REUSED):
            mallopt(trim_threshold, _MOST_KEPT)


def _keeps_images_apart(module: nn.Module) -> bool:
    """A user's own layer may mix the images of a batch, or draw once for all of them."""
    uses_batch_statistics = isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None
    draws = type(module).__module__.startswith("torchvision.transforms") and type(module).__name__ != "Normalize"
    is_stock = type(module).__module__.startswith(_LIBRARIES) and "forward" not in vars(module)
    return is_stock and not uses_batch_statistics and not draws
