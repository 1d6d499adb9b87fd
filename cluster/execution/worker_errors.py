"""Passing an error from a Ray worker to the driver as data, since Ray would wrap it in a traceback of its own."""

from pydantic import BaseModel

from plumeforge.errors import InputError, PlumeforgeError, ProcessingError

REPORTED_ERRORS = (PlumeforgeError, OSError)
"""The exceptions whose message is enough, and which a retry wouldn't fix."""


class WorkerError(BaseModel):
    """The class and message of one of `REPORTED_ERRORS`, serialisable as JSON."""

    is_input_error: bool
    message: str

    @classmethod
    def from_exception(cls, error: Exception) -> WorkerError:
        """Describe `error`. Anything but an InputError, such as an OSError for a full disk, counts as a failure."""
        # A file name that isn't UTF-8 leaves surrogates in the message, which JSON can't encode.
        message = str(error).encode(errors="backslashreplace").decode()
        return cls(is_input_error=isinstance(error, InputError), message=message)

    def to_exception(self) -> PlumeforgeError:
        """Return the InputError or ProcessingError for the driver to raise."""
        return InputError(self.message) if self.is_input_error else ProcessingError(self.message)
