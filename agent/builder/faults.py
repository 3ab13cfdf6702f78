"""Decides whose fault a failure is, and words it."""

import errno
import os
from collections.abc import Iterable

from agent.errors import DeviceFault, FieldmodelError
from agent.host import files
from agent.ipc.jobs import JobFailed
from model_contracts.errors import ContractError

_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EROFS)


def is_device_fault(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in _SHORTAGES or files.tells_of_passing_trouble(str(error))
    # By name, since this must work where TensorFlow cannot be imported.
    name = type(error).__name__
    if name in ("UnknownError", "InternalError", "UnavailableError"):
        return any(os.strerror(code) in str(error) for code in _SHORTAGES) or files.tells_of_passing_trouble(str(error))
    return isinstance(error, MemoryError | DeviceFault) or name == "ResourceExhaustedError"


def as_failure(error: BaseException) -> JobFailed:
    if isinstance(error, DeviceFault):
        return JobFailed(str(error), "device")
    if is_device_fault(error):
        return JobFailed(
            f"This machine ran short while building ({summary(error)}). Free some memory or disk.", "device"
        )
    if isinstance(error, ContractError | FieldmodelError):
        return JobFailed(str(error), "release")
    return JobFailed(f"The model could not be built: {summary(error)}. Run with --verbose for the details.", "release")


def summary(error: BaseException) -> str:
    text = " ".join(str(getattr(error, "message", None) or error).split())
    return f"{type(error).__name__}: {text[:700]}".rstrip(".: ")


def listed(names: Iterable[str], limit: int = 8) -> str:
    items = list(names)
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more
