"""What can go wrong with an endpoint. No message holds a secret."""

from art_vit.errors import UserError


class RemoteError(UserError, RuntimeError):
    """The endpoint refused, or could not be reached."""


class BadAnswerError(RemoteError):
    """The endpoint answered, but not with a classification."""


class CallLimitError(RemoteError):
    """Going on would pass `max_calls`."""


class TransientError(RemoteError):
    """A failure that is worth another try.

    :param retry_after: The seconds that the server asked us to wait.
    :param sent: False where the call never left this machine.
    :param answered: Whether the server said anything at all.
    """

    def __init__(self, message: str, retry_after: float = 0.0, *, sent: bool = True, answered: bool = False) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.sent = sent
        self.answered = answered


class UnknownLabelWarning(UserWarning):
    """The endpoint named a label that is none of the classes."""
