"""The one error that bad data raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class DataError(ValueError):
    """Data that cannot be used. The message names the place, the cause and the cure."""


@contextmanager
def reading(place: object, cure: str, *causes: type[Exception]) -> Iterator[None]:
    """Report a failure of the file system, or one of a library's `causes`, as a `DataError` about `place`."""
    expected: tuple[type[Exception], ...] = (OSError, *causes)
    try:
        yield
    except DataError:
        raise
    except expected as error:
        raise DataError(f"{place}: cannot be read ({error}). {cure}") from error
