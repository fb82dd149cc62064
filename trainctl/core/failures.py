"""From an exception to the message and the exit status that a user gets."""

import errno

from trainctl.core.errors import TrainctlError


class PeerError(TrainctlError):
    """Another MPI rank failed, and it is the one to say why."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def explain_failure(error: BaseException) -> tuple[str, int]:
    message, status = _message_and_status(error)
    return " ".join([message, *getattr(error, "__notes__", ())]), status


def _message_and_status(error: BaseException) -> tuple[str, int]:
    if isinstance(error, TrainctlError):
        return str(error), error.exit_code
    if isinstance(error, KeyboardInterrupt):
        return str(error) or "Interrupted.", getattr(error, "exit_code", 130)
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return "Out of memory. Close other programs, allow this one more, or use a smaller network or less data.", 1
    if isinstance(error, OSError):
        wrong_path = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError | FileExistsError)
        cause = error.strerror or str(error)
        return (f"{error.filename}: {cause}." if error.filename else f"{cause}."), 2 if wrong_path else 1
    return f"{type(error).__name__}: {error}", 1
