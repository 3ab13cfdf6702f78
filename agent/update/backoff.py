"""Kinds of failure, and how long a release waits before it is tried again after each. No I/O, no clock."""

from enum import Enum, auto

from msgspec import Struct

_LONGEST_FIRST_WAIT = 15
_FIRST_URGENT_WAIT = 0.25
# Requests wait through this many failures to get a version back, before they are told that nothing answers.
PATIENT_FAILURES = 5


class Fault(Enum):
    """What a failure is laid to. Only the first two can reject a release."""

    RELEASE = auto()
    # The release, or damage to a build that had no seal yet. The second of these counts as `RELEASE`.
    BUILD = auto()
    # The release needs a newer agent.
    UNSUPPORTED = auto()
    # The store answered, but this release's files are missing or damaged.
    FILES = auto()
    # The link or the disk.
    IO = auto()
    # The device cannot run the engine of a build.
    ENGINE = auto()
    # The daemon went down, as in a power cut that the work itself may have caused.
    INTERRUPTED = auto()
    # Anything else on the device, such as a lack of memory.
    DEVICE = auto()


class Backoff(Struct, frozen=True):
    """One release's failures in a row, and when it may be tried again."""

    fault: Fault
    problem: str
    failures: int
    until: float
    # It failed on a build that is here, and not on the way to a new build.
    of_start: bool = False

    @property
    def spares_others(self) -> bool:
        """The trouble is with this release alone, so an older one is worth downloading meanwhile."""
        return self.fault in (Fault.UNSUPPORTED, Fault.FILES)

    @property
    def is_hopeful(self) -> bool:
        """It has failed so few times that it is still worth waiting for."""
        return self.failures <= PATIENT_FAILURES


def seconds_to_wait(
    fault: Fault, failures: int, poll_seconds: float, *, for_worker: bool, stranded: bool = False
) -> float:
    """Doubles with each failure, up to a limit that is low for what costs little, or for a model that is down."""
    if for_worker:
        return _FIRST_URGENT_WAIT * 2.0 ** min(failures - 1, 7)
    most_doublings = 4 if fault in (Fault.FILES, Fault.IO) else 8
    usual = min(poll_seconds, _LONGEST_FIRST_WAIT) * 2.0 ** min(failures - 1, most_doublings)
    return min(usual, _FIRST_URGENT_WAIT * 2.0 ** min(failures - 1, 10)) if stranded else usual
