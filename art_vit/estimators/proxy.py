"""A module that stands for the user's module, as ART's `.model` is the user's module."""

import threading
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

# These are the user's module's own, so torch's methods find its layers and weights in the proxy too.
_SHARED = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
# By these, a tool would take the proxy for a compiled wrapper, and go round it.
_HIDDEN = ("__", "_orig_mod", "_torchdynamo")


class _ThreadState(threading.local):
    """Each thread has its own, so that one thread's `fit` does not put another's `predict` in train mode."""

    training = False
    follows_layers = False  # Whether each layer's own flag counts, as it does after a call of `train` or `eval`.
    has_started_training = False


class ModuleProxy(nn.Module):
    """Reads, edits and conversions reach `plain`. A subclass sets its own attributes before it sets `plain`.

    Setting `training` changes only how this thread's passes run. `train` also sets the layers' flags, as on any module.
    """

    plain: nn.Module

    def __init__(self) -> None:
        self._thread = _ThreadState()
        super().__init__()
        self.training = False
        for name in _SHARED:
            del vars(self)[name]

    @property
    def training(self) -> bool:
        return self._thread.training

    @training.setter
    def training(self, training: bool) -> None:
        self._thread.training = training
        self._thread.follows_layers = False

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        # Attacks call `eval`, and a module that came in train mode must still be in it afterwards.
        if mode or self._thread.has_started_training or not self.plain.training:
            self.follow_layers()
        return self

    def follow_layers(self) -> None:
        """Put the layers in the present mode. Passes then obey each one's flag, until `training` is set again."""
        thread = self._thread
        if not thread.follows_layers:
            if thread.training or any(layer.training for layer in self.plain.modules()):
                self.plain.train(thread.training)
            thread.follows_layers = True
            thread.has_started_training = thread.training

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        if not self._thread.follows_layers:
            self.train(self.training)
        self.plain.apply(fn)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        self.plain.to(*args, **kwargs)
        return self

    def cuda(self, device: int | torch.device | None = None) -> Self:
        self.plain.cuda(device)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # ART's APGD puts this in a wrapper, which it moves to the first GPU or the CPU. Passes move their input back.
        probe = next(self.plain.parameters(), torch.empty(0)).new_empty(0)
        if fn(probe).device == probe.device:
            self.plain._apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.plain.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.plain.load_state_dict(*args, **kwargs)

    def register_buffer(self, *args: Any, **kwargs: Any) -> None:
        self.plain.register_buffer(*args, **kwargs)

    def register_parameter(self, *args: Any, **kwargs: Any) -> None:
        self.plain.register_parameter(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self.plain[index]  # type: ignore[index]

    def __setitem__(self, index: Any, layer: nn.Module) -> None:
        self.plain[index] = layer  # type: ignore[operator]

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_HIDDEN) or "plain" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.plain, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._owns(name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.plain, name, value)

    def __delattr__(self, name: str) -> None:
        if self._owns(name):
            object.__delattr__(self, name)
        else:
            delattr(self.plain, name)

    def _owns(self, name: str) -> bool:
        return "plain" not in vars(self) or name in vars(self) or name in _SHARED or hasattr(type(self), name)
