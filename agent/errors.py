"""Errors, grouped by what the caller should do next. Each message names the cause and the fix."""

from typing import ClassVar


class FieldmodelError(Exception):
    """Any failure that is explained to a user."""

    # Its name on the wire.
    code: ClassVar[str] = "failed"


class UsageError(FieldmodelError):
    """A flag or setting is wrong."""


class ReleaseFault(FieldmodelError):
    """The release is at fault: reject it, and do not try again."""


class DeviceFault(FieldmodelError):
    """The machine is short of something, such as disk or memory: try again later."""


class StoreError(FieldmodelError):
    """The store is out of reach or not to be believed: try again later."""


class InvalidInput(FieldmodelError, ValueError):
    """The request does not suit the model. Sending it again will not help."""

    code = "invalid_input"


class Refused(InvalidInput):
    """The model turns the request down on purpose, by an assertion or for its size. The release is not to blame."""


class Unvouched(InvalidInput):
    """TensorFlow might answer this request, but the engine cannot be trusted to give the same."""


class TooLarge(InvalidInput):
    """The request or its answer is past a stated limit."""

    code = "too_large"


class OutOfMemory(TooLarge, MemoryError):
    """The request needs more memory than the device can give it."""


class NotFound(FieldmodelError, LookupError):
    """The device has no such model or version."""

    code = "not_found"


class Unavailable(FieldmodelError, ConnectionError):
    """The daemon cannot be reached, or has no proved version yet. Try again."""

    code = "unavailable"


class Busy(FieldmodelError):
    """The queue is full. Slow down and try again."""

    code = "busy"


class DeadlineExceeded(FieldmodelError, TimeoutError):
    """No answer came in the time allowed."""

    code = "deadline_exceeded"


class StateLost(FieldmodelError):
    """A stream's state is gone, and this call was not run. The stream starts again from the initial state."""

    code = "state_lost"


class ModelFailure(FieldmodelError):
    """The model raised, crashed or hung on this input."""

    code = "model_failure"


class PermissionDenied(FieldmodelError):
    """This user may not do that."""

    code = "permission_denied"


class ProtocolError(FieldmodelError):
    """The other side broke the wire format. The connection is closed."""

    code = "protocol_error"


_BY_CODE = {
    kind.code: kind
    for kind in (
        InvalidInput, TooLarge, NotFound, Unavailable, Busy, DeadlineExceeded, ModelFailure, PermissionDenied,
        ProtocolError, StateLost,
    )
}  # fmt: skip


def from_code(code: str, message: str) -> FieldmodelError:
    return _BY_CODE.get(code, FieldmodelError)(message)
