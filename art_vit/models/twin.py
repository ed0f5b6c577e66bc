"""Twins: copies of a module tree that share its weights, so that modules can be swapped without touching the user's."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from art_vit.models.families import UnsupportedModelError

_locks: WeakKeyDictionary[nn.Module, AbstractContextManager[bool]] = WeakKeyDictionary()
_cast_weights: WeakValueDictionary[tuple[object, ...], Tensor] = WeakValueDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


def lock_of(module: nn.Module) -> AbstractContextManager[bool]:
    """Held for each pass through `module` or its twins, since a pass sets flags and draws that all of them share."""
    return _locks.setdefault(module, threading.RLock())


def make_twin(module: nn.Module, _twins: dict[nn.Module, nn.Module] | None = None) -> nn.Module:
    twins = {} if _twins is None else _twins
    # A compiled wrapper would go on calling the original.
    module = module._modules.get("_orig_mod") or module
    if module in twins:
        return twins[module]
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedModelError("A TorchScript model cannot be opened up. Pass the module that it was made from.")
    if "forward" in vars(module):
        raise UnsupportedModelError(
            f"This {type(module).__name__} has `forward` set on the instance, which would bypass any defence. "
            "Define `forward` in a subclass."
        )
    twin = twins[module] = object.__new__(type(module))
    vars(twin).update(vars(module))
    vars(twin).pop("_compiled_call_impl", None)
    vars(twin)["_modules"] = {
        name: None if child is None else make_twin(child, twins) for name, child in module._modules.items()
    }
    return twin


class CastWeights:
    """Gives a twin weights in another dtype, which all twins share and `refresh` keeps equal to the originals."""

    def __init__(self, twin: nn.Module, dtype: torch.dtype, nb_classes: int) -> None:
        self._originals: list[tuple[dict[str, Any], str]] = []
        self._copies: list[Tensor] = []
        # Logits rounded to half precision tie far too often for an attack that compares them.
        widths = (1, 2) if nb_classes == 2 else (nb_classes,)
        heads = [m for m in twin.modules() if isinstance(m, nn.Linear) and m.out_features in widths][-1:]
        for module in twin.modules():
            for store in ("_parameters", "_buffers"):
                vars(module)[store] = self._cast(vars(module)[store], torch.float32 if module in heads else dtype)
        for head in heads:
            vars(head)["_forward_pre_hooks"] = head._forward_pre_hooks.copy()
            head.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))

    def _cast(self, originals: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
        cast = dict(originals)
        for name, tensor in originals.items():
            if tensor is not None and tensor.is_floating_point():
                key = id(originals), name, dtype, tensor.shape, tensor.device
                copy = _cast_weights.get(key)
                if copy is None:
                    copy = tensor.detach().to(dtype, copy=True)
                    copy = nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy
                cast[name] = _cast_weights[key] = copy
                self._originals.append((originals, name))
                # `.data` has its own version counter, so a refresh does not invalidate a graph that is still open.
                self._copies.append(copy.data)
        return cast

    @torch.no_grad()
    def refresh(self) -> None:
        """Copying on every call is cheap beside the call, and no change to the weights can go unnoticed."""
        if self._copies:
            torch._foreach_copy_(self._copies, [store[name] for store, name in self._originals])


class Mode(NamedTuple):
    """How one pass runs. `layers` names kinds of layer with a `training` flag of their own, and the last one wins."""

    training: bool = False
    weight_gradients: bool = False
    layers: tuple[tuple[tuple[type, ...], bool], ...] = ()

    def trains(self, module: nn.Module) -> bool:
        return next((flag for kinds, flag in reversed(self.layers) if isinstance(module, kinds)), self.training)


@contextmanager
def held_in_mode(modules: list[nn.Module], mode: Mode) -> Iterator[None]:
    """Hold `modules` in `mode`, and put their flags back afterwards."""
    switched = [
        module for module in modules if module.training != (mode.trains(module) if mode.layers else mode.training)
    ]
    weights = []
    if not mode.weight_gradients and torch.is_grad_enabled():
        weights = [p for module in modules for p in module._parameters.values() if p is not None and p.requires_grad]
    _switch(switched, weights, requires_grad=False)
    try:
        yield
    finally:
        _switch(switched, weights, requires_grad=True)


def _switch(modules: list[nn.Module], weights: list[nn.Parameter], requires_grad: bool) -> None:
    for module in modules:
        if "training" in vars(module):
            vars(module)["training"] = not module.training  # nn.Module.__setattr__ is ten times slower
        else:
            module.training = not module.training
    for weight in weights:
        weight.requires_grad = requires_grad
