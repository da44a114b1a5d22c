"""The library's failures as exceptions."""

CUDA_ERROR = 1
INVALID_ARGUMENT = 4
INVALID_USAGE = 5
TIMEOUT = 8


class Error(RuntimeError):
    """A failure of the library, with its message. `code` is the `ncclResult_t`."""

    def __init__(self, message: str, code: int = INVALID_USAGE) -> None:
        super().__init__(message)
        self.code = code


class ArgumentError(Error, ValueError):
    """A bad argument. The communicator stays usable."""

    def __init__(self, message: str, code: int = INVALID_ARGUMENT) -> None:
        super().__init__(message, code)
