"""Keeping a run in order when memory runs out, or when a user's code ends the program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from art_vit.errors import UserError

T = TypeVar("T")


def within_memory(work: Callable[[int], T], batch_size: int) -> tuple[T, int]:
    """Start `work` again with half the batch for as long as memory runs out. Also return the batch that fitted."""
    while True:
        try:
            return work(batch_size), batch_size
        except (torch.OutOfMemoryError, MemoryError):
            if batch_size == 1:
                raise
        # Outside the handler, whose traceback holds on to the tensors.
        batch_size //= 2
        torch.cuda.empty_cache()


@contextmanager
def refusing_exits() -> Iterator[None]:
    """Turn `sys.exit()` into an error. Otherwise a plug-in could end a gate with status 0 before it has checked."""
    try:
        yield
    except SystemExit as error:
        raise UserError(
            f"The code of a model, a defence or an attack called sys.exit({error.code!r}). Remove that call."
        ) from error
