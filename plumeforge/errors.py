"""The exceptions that Plumeforge raises, and the exit status of each."""


class PlumeforgeError(Exception):
    """An error whose message explains it without a traceback."""

    exit_status = 1


class InputError(PlumeforgeError):
    """Invalid input. The message names the file or parameter, and the cause."""

    exit_status = 2


class ProcessingError(PlumeforgeError):
    """A failure on valid input, such as a crashed renderer, a missing library or exhausted memory."""
