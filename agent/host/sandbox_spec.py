"""What a child may do. `agent.host.sandbox` says how that is enforced."""

from typing import Literal, NamedTuple

import msgspec

Priority = Literal["normal", "low", "idle"]


class Sandbox(msgspec.Struct, frozen=True):
    readable: tuple[str, ...]
    # The one folder that may be written to. It is also the working, home and temporary folder's parent.
    writable: str
    confined: bool = True
    priority: Priority = "normal"
    # Out of memory, the kernel ends the process with the highest score first.
    oom_score: int = 0
    # Another folder that may be written to, if it exists.
    cache: str | None = None
    gpu: bool = False
    # An accelerator's device files, as patterns. With any, what the kernel says of devices may be read too.
    devices: tuple[str, ...] = ()
    # On Windows, the most that it and its descendants may allocate, touched or not. The default is all the memory.
    memory: int | None = None


class ChildSetup(msgspec.Struct, frozen=True):
    """The first thing that a child is told."""

    sandbox: Sandbox
    # A worker that was started early has yet to get its working folder and environment.
    folder: str
    variables: dict[str, str]


class Gap(NamedTuple):
    """Something that a confined child can do after all."""

    text: str
    fix: str
