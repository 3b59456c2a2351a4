"""The one kind of error that commands print without a traceback."""


class UserError(Exception):
    """Its message names the cause and, where there is one, the remedy."""
