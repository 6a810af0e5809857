"""The exceptions that running a bundle can raise."""


class EdgenasError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


class TensorRTUnavailableError(EdgenasError):
    """TensorRT cannot be imported, is too old, or has no GPU."""


class EngineError(EdgenasError):
    """A TensorRT engine failed to build, load or run."""
