"""Settings that hold inside a block: for one thread, or for the whole process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch

T = TypeVar("T")


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give `variable` that value inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class SharedSwitch:
    """Holds `setting` from the first thread that enters until the last one leaves."""

    def __init__(self, setting: Callable[[], AbstractContextManager[object]]) -> None:
        self._setting = setting
        self._held = ExitStack()
        self._users = 0
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._held.enter_context(self._setting())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._held.close()


without_compiling = SharedSwitch(lambda: torch.compiler.set_stance("force_eager"))
