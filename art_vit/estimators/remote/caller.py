"""The one way out to an endpoint, where calls are counted, paced and retried."""

import copy
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING, Any, Self, TypeVar

from art_vit.checks import check_count, check_number, import_extra
from art_vit.estimators.remote.errors import CallLimitError, RemoteError, TransientError

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")
_FIRST_BACKOFF = 0.1
_LONGEST_BACKOFF = 10.0
# An address that has never said anything is more likely wrong than busy.
_TRIES_BEFORE_ANY_ANSWER = 4
_MOST_THREADS = 256


class Caller:
    """Makes calls from any number of threads, under one count and one pace. `RemoteClassifier` has the arguments."""

    def __init__(
        self, max_calls: int | None, concurrency: int, rate: float | None, retries: int, max_wait: float
    ) -> None:
        import_extra("tenacity", "remote")
        if max_calls is not None:
            check_count("max_calls", max_calls, 0)
        if rate is not None:
            check_number("rate", rate, above=True)
        check_count("concurrency", concurrency)
        check_number("concurrency", concurrency, 1, _MOST_THREADS)
        check_count("retries", retries, 0)
        check_number("max_wait", max_wait)
        self.max_calls = max_calls
        self.concurrency = concurrency
        self.calls = 0
        self.failed_calls = 0
        self._interval = 1 / rate if rate else 0.0
        self._retries = retries
        self._max_wait = max_wait
        self._ever_answered = False
        self._not_before = -math.inf
        self._lock = threading.RLock()

    def require(self, calls: int) -> None:
        if self.max_calls is not None and self.calls + calls > self.max_calls:
            raise CallLimitError(
                f"{self.calls} of the {self.max_calls} calls that `max_calls` allows are spent, and this needs "
                f"{calls} more. Raise --max-calls or `max_calls`, or use fewer images or queries."
            )

    def part(self, calls: int, among: int) -> Self:
        with self._lock:
            self.require(calls)
            if self.max_calls is not None:
                self.max_calls -= calls
        part = copy.copy(self)
        part.calls = 0
        part.failed_calls = 0
        part.max_calls = calls
        part._interval = self._interval * among
        return part

    def take_back(self, shared: int, calls: int, failed_calls: int) -> None:
        with self._lock:
            self.calls += calls
            self.failed_calls += failed_calls
            if self.max_calls is not None:
                self.max_calls += shared

    def call(self, send: Callable[[], T], stop: threading.Event | None = None) -> T:
        """The result of `send`, which makes one call each time. Setting `stop` ends any waiting."""
        import tenacity

        stop = stop or threading.Event()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            wait=tenacity.wait_random_exponential(_FIRST_BACKOFF, min(_LONGEST_BACKOFF, self._max_wait)),
            stop=self._is_hopeless,
            sleep=stop.wait,  # type: ignore[arg-type]
        )
        try:
            return retrying(self._attempt, send, stop)
        except tenacity.RetryError as error:
            last = error.last_attempt
            raise RemoteError(f"{last.exception()} Gave up after try {last.attempt_number}.") from None

    def run_all(self, jobs: Sequence[Callable[[threading.Event], None]]) -> None:
        """Run jobs of one call each. At the first failure, those under way finish and no other starts."""
        self.require(len(jobs))
        stop = threading.Event()
        if min(self.concurrency, len(jobs)) <= 1:
            for job in jobs:
                job(stop)
            return
        with ThreadPoolExecutor(self.concurrency) as pool:
            try:
                for future in as_completed([pool.submit(job, stop) for job in jobs]):
                    future.result()
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)

    def _attempt(self, send: Callable[[], T], stop: threading.Event) -> T:
        self._take_turn(stop)
        try:
            result = send()
        except TransientError as error:
            with self._lock:
                if error.sent:
                    self.failed_calls += 1
                else:
                    self.calls -= 1
                self._ever_answered |= error.answered
                # The server asks this of the whole client, so every thread waits.
                self._not_before = max(self._not_before, time.monotonic() + min(error.retry_after, self._max_wait))
            raise
        self._ever_answered = True
        return result

    def _take_turn(self, stop: threading.Event) -> None:
        while not stop.is_set():
            with self._lock:
                self.require(1)
                now = time.monotonic()
                delay = self._not_before - now
                if delay <= 0:
                    self._not_before = now + self._interval
                    self.calls += 1
                    return
            stop.wait(delay)
        raise CancelledError

    def _is_hopeless(self, state: "RetryCallState") -> bool:
        tries = state.attempt_number
        return tries > self._retries or (not self._ever_answered and tries >= _TRIES_BEFORE_ANY_ANSWER)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # A copy with a count of its own could spend the cap a second time.
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_not_before": -math.inf}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
