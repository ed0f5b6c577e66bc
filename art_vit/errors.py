"""The error for a user's mistake."""


class UserError(ValueError):
    """Bad input, with a message that names the cause and the cure.

    A command prints it as one line. Any other exception is a bug of ours, and keeps its traceback.
    """
