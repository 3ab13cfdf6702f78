"""Streams: the state that a model carries from call to call, kept here for each caller apart.

Workers remember nothing. Each step sends the stream's state along with the request, and takes the new state out of the
answer. So a step is an ordinary call: after a crash it is run again from the same state, and so is never applied twice.
The state moves on only with a good answer, and a stream's steps run one at a time, in the order in which they came.

An answer can still be lost on its way, as when the caller's timeout comes first. So a caller may number its calls, and
say which was the last to be answered. The state before the latest step is kept too, and a step that its caller never
saw is taken back.

A state means something only to the release that made it. When another goes live, the old one's worker is kept for the
streams that are on it. No state is ever replaced in silence: a stream that cannot go on is dropped, and each of its
steps raises `StateLost` until its caller starts it again.
"""

import asyncio
import itertools
import random
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from agent.errors import Busy, InvalidInput, StateLost
from agent.ipc.frames import Tensors, size_of
from agent.serving.inputs import check_inputs, find_signature
from agent.serving.observers import RUN_OF_STEPS, StreamSample
from agent.serving.version import Outputs, ServedVersion
from agent.settings.run import Settings
from model_contracts.state import split_state

# For one model. Twice this may be held, since the state before the latest step is kept too.
MAX_STATE_BYTES = 128 << 20
# Each has a worker, so this bounds the memory that endless streams can hold through any number of swaps.
MAX_OLD_VERSIONS = 3
# With no room for two workers, an update waits this long for streams to end.
STOP_FIRST_SECONDS = 60
_REASONS_KEPT = 1024

_serials = itertools.count()


@dataclass(frozen=True)
class StreamStep:
    """A request's place in a stream."""

    key: Hashable
    # It opens the stream, or starts it again, on the live version.
    start: bool = False
    # The stream is closed once this is answered.
    end: bool = False
    # Grows with each call, answered or not. `after` is that of the last one to be answered, or 0.
    number: int | None = None
    after: int = 0


@dataclass(eq=False)
class Stream:
    key: Hashable
    release: str
    version: int
    # The connection with which it ends, if any.
    owner: object = None
    # By the number of the call that made it: the latest, and the one before if calls are numbered.
    states: dict[int, Tensors] = field(default_factory=lambda: {0: {}})
    latest_number: int = 0
    answered: int = 0
    # What it counts for against MAX_STATE_BYTES.
    size: int = 0
    used_at: float = field(default_factory=time.monotonic)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    # Unlike its key, no later stream has this.
    serial: int = field(default_factory=lambda: next(_serials))
    sample: StreamSample | None = None
    # Why its state is gone.
    lost: str | None = None


class Streams:
    """The streams on one model."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._most = settings.max_streams if settings else Settings.max_streams
        self._idle_seconds = settings.stream_timeout if settings else Settings.stream_timeout
        self._streams: dict[Hashable, Stream] = {}
        # Why streams were dropped, for callers who have yet to come back.
        self._reasons: dict[Hashable, str] = {}
        # By release, oldest first: a version that is no longer live, and the event to set when it may stop.
        self._old: dict[str, tuple[ServedVersion, asyncio.Event]] = {}
        self._has_live = False
        self._timer: asyncio.TimerHandle | None = None
        self._none = asyncio.Event()
        self._none.set()
        # Since the daemon started.
        self.losses = 0

    def __len__(self) -> int:
        return len(self._streams)

    @property
    def old_versions(self) -> list[ServedVersion]:
        return [served for served, _ in self._old.values()]

    # Opening, finding and closing

    def open(self, key: Hashable, on: ServedVersion, owner: object = None) -> Stream:
        """It takes the place of any that has this key."""
        replaced = self._streams.get(key)
        if replaced is None and len(self._streams) >= self._most:
            raise Busy(f"{self._most} streams are open on {on.name!r}. Close some, or raise the setting max_streams.")
        stream = Stream(key, on.release, on.version, owner)
        self._streams[key] = stream
        if replaced:
            self._let_go_if_unused(replaced.release)
        self._reasons.pop(key, None)
        self._none.clear()
        if self._timer is None:
            self._expire_idle()
        return stream

    def get(self, key: Hashable) -> Stream | None:
        return self._streams.get(key)

    def find(self, key: Hashable) -> Stream:
        stream = self._streams.get(key)
        if stream is None:
            unknown = "the daemon has no such stream: it was restarted, or the stream was closed or never started"
            raise _state_lost(self._reasons.get(key, unknown))
        return stream

    def close(self, stream: Stream) -> None:
        if self._streams.get(stream.key) is not stream:
            return
        del self._streams[stream.key]
        if not self._streams:
            self._none.set()
        self._let_go_if_unused(stream.release)

    def close_all_of(self, owner: object) -> None:
        for stream in list(self._streams.values()):
            if stream.owner is owner:
                self.close(stream)

    def drop(self, reason: str, version: int | None = None) -> None:
        """All of them, or those on one version. `reason` completes "The stream's state is lost, because ..."."""
        for stream in list(self._streams.values()):
            if version in (None, stream.version):
                self._drop(stream, reason)
        for served in self.old_versions:
            if version in (None, served.version):
                self._let_go(served.release)

    def _drop(self, stream: Stream, reason: str) -> None:
        stream.lost = reason
        stream.states = {}
        if self._streams.get(stream.key) is not stream:
            return
        self.losses += 1
        self._reasons[stream.key] = reason
        if len(self._reasons) > _REASONS_KEPT:
            del self._reasons[next(iter(self._reasons))]
        self.close(stream)

    def _on(self, release: str) -> list[Stream]:
        return [stream for stream in self._streams.values() if stream.release == release]

    def _expire_idle(self) -> None:
        now = time.monotonic()
        for stream in list(self._streams.values()):
            if now - stream.used_at >= self._idle_seconds and not stream.turn.locked():
                self._drop(stream, f"it was unused for {self._idle_seconds:g} s (the setting stream_timeout)")
        self._timer = None
        if self._streams:
            self._timer = asyncio.get_running_loop().call_later(self._idle_seconds / 20, self._expire_idle)

    # Versions

    def version_of(self, stream: Stream, live: ServedVersion | None) -> ServedVersion | None:
        """None if no version is live. The stream's own may be starting again."""
        if not stream.lost:
            if live and live.release == stream.release:
                return live
            if stream.release in self._old and not self._old[stream.release][0].retired:
                return self._old[stream.release][0]
            if live is None:
                return None
            self._drop(stream, f"version {stream.version} has stopped, and version {live.version} has taken its place")
        raise _state_lost(str(stream.lost))

    def keep(self, old: ServedVersion) -> asyncio.Event:
        """`old` is no longer live. It must go on answering until the event is set."""
        unneeded = asyncio.Event()
        if self._on(old.release):
            self._old[old.release] = old, unneeded
        else:
            unneeded.set()
        return unneeded

    def set_live(self, live: ServedVersion | None) -> None:
        self._has_live = live is not None
        if live is None:
            return
        # The streams on its release move over to it.
        self._let_go(live.release)
        if len(self._old) > MAX_OLD_VERSIONS:
            oldest = self.old_versions[0].version
            self.drop(f"version {oldest} is too old: streams keep at most {MAX_OLD_VERSIONS} earlier versions", oldest)

    async def make_room(self) -> None:
        """Before the live worker is stopped for another. Its streams go on afterwards if the same release is back."""
        # With none, the streams are themselves waiting for the next worker.
        if self._has_live and self._streams:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._none.wait(), STOP_FIRST_SECONDS)
        for served in self.old_versions:
            self.drop(f"there was no room to keep version {served.version}", served.version)

    def _let_go_if_unused(self, release: str) -> None:
        if release in self._old and not self._on(release):
            self._let_go(release)

    def _let_go(self, release: str) -> None:
        if release in self._old:
            self._old.pop(release)[1].set()

    # Steps

    async def run(
        self,
        stream: Stream,
        step: StreamStep,
        served: ServedVersion,
        signature: str | None,
        tensors: Tensors,
        serial: int = 0,
    ) -> Outputs:
        """The caller holds `stream.turn`."""
        chosen = find_signature(served.build.signatures, signature)
        inputs = check_inputs(chosen, tensors, in_stream=True)
        before = self._state_before(stream, step)
        sample = None
        if chosen.state:
            inputs |= before
            sample = _sample_of(stream)
        answer = await served.run(chosen.name, inputs, sample=sample, serial=serial)
        if stream.lost:
            raise _state_lost(stream.lost)
        outputs, state = split_state(answer)
        self._advance(stream, step, before, {**before, **state})
        return outputs

    def _state_before(self, stream: Stream, step: StreamStep) -> Tensors:
        if step.number is None:
            return stream.states[max(stream.states)]
        if step.number < stream.latest_number:
            # Its caller gave up on it, and it was overtaken on the way here.
            raise InvalidInput(f"Step {step.number} came after step {stream.latest_number}. Make one call at a time.")
        if step.after not in stream.states or step.after >= step.number:
            raise InvalidInput(f"Step {step.number} cannot follow step {step.after}. Name the last that was answered.")
        stream.latest_number = step.number
        return stream.states[step.after]

    def _advance(self, stream: Stream, step: StreamStep, before: Tensors, after: Tensors) -> None:
        size = size_of(after)
        if size > stream.size:
            others = sum(other.size for other in self._streams.values() if other is not stream)
            if others + size > MAX_STATE_BYTES:
                raise Busy(
                    f"The states of this model's streams would pass {MAX_STATE_BYTES >> 20} MiB. "
                    "Close or reset some streams, or send fewer rows."
                )
        stream.size = size
        stream.answered += 1
        # A copy, since a view would keep the whole of the worker's reply in memory.
        kept = {name: replace(tensor, data=bytes(tensor.data)) for name, tensor in after.items()}
        stream.states = {0: kept} if step.number is None else {step.after: before, step.number: kept}
        if step.end:
            self.close(stream)


def _sample_of(stream: Stream) -> StreamSample:
    if stream.sample is None or stream.answered % RUN_OF_STEPS == 0:
        stream.sample = StreamSample(stream.serial, random.random())
    return stream.sample


def _state_lost(reason: str) -> StateLost:
    return StateLost(
        f"The stream's state is lost, because {reason}. This call was not run, and the state starts again."
    )
