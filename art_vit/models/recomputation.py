"""Gradient checkpointing runs parts of a model again in the backward pass. They must run as they did the first time.

By then the model's flags are back as the user had them, and the defences would draw anew. torch has no hook for a
checkpoint that someone else's code makes, so two of its classes are swapped while one of our passes runs.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils import checkpoint

from art_vit.models.switches import SharedSwitch

Conditions = Callable[[], AbstractContextManager[object]]

_note_conditions: ContextVar[Callable[[], Conditions] | None] = ContextVar("art_vit_conditions", default=None)


class _FaithfulFrame(checkpoint._CheckpointFrame):
    def __init__(self, recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        note = _note_conditions.get()
        if note is not None and torch.is_grad_enabled():
            recompute = _under(note(), recompute)
        super().__init__(recompute, *args, **kwargs)


class _NotReentrant(checkpoint.CheckpointFunction):
    """The reentrant kind of checkpoint cannot give the gradient of the images alone."""

    @classmethod
    def apply(cls, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if _note_conditions.get() is None:
            return super().apply(function, preserve_rng_state, *args)
        return checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def _under(conditions: Conditions, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with conditions():
            return function(*args, **kwargs)

    return run


@SharedSwitch
@contextmanager
def _classes_swapped() -> Iterator[None]:
    ours = {"_CheckpointFrame": _FaithfulFrame, "CheckpointFunction": _NotReentrant}
    usual = {name: vars(checkpoint)[name] for name in ours}
    vars(checkpoint).update(ours)
    try:
        yield
    finally:
        vars(checkpoint).update(usual)


@contextmanager
def recomputing_faithfully(note_conditions: Callable[[], Conditions]) -> Iterator[None]:
    """Each checkpoint made in the block calls `note_conditions`, and is later recomputed inside what that returns."""
    token = _note_conditions.set(note_conditions)
    try:
        with _classes_swapped():
            yield
    finally:
        _note_conditions.reset(token)
