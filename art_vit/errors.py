"""The errors that a command prints as one line."""


class UserError(ValueError):
    """Bad input, with a message that names the cause and the cure.

    A command prints it as one line. Any other exception is a bug of ours, and keeps its traceback.
    """


class MissingExtra(ModuleNotFoundError):
    """An optional dependency is not installed. The message names the extra that has it."""
