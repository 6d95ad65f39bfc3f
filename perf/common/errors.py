"""The error that the command line shows without a traceback."""


class UsageError(Exception):
    """The command cannot run as asked. The message names the cause."""
