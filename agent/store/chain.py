"""Runs python-tuf over a store's metadata, here or in a child that ends afterwards.

python-tuf and the cryptography behind it take 12 MB, and a device needs them only when the store has changed. So the
supervisor leaves them to a confined child. That has no network: it asks for each file over its channel.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import msgspec

from agent.errors import StoreError
from agent.host.children import Child
from agent.host.sandbox import Sandbox
from agent.host.transport import Connection
from agent.ipc import frames
from agent.ipc.children import start_child
from agent.store import layout
from agent.store.backend import Denied, Missing
from model_contracts.release import Blob
from model_contracts.tensors import Tensor


class ChainJob(msgspec.Struct, frozen=True):
    # It holds the metadata that is trusted already, and is given whatever is verified, even if the rest fails.
    folder: str
    root: bytes
    target: str
    # The store, for messages.
    location: str
    now: float


class Verified(NamedTuple):
    root_version: int
    # As it is signed, or None if it is not listed.
    target: Blob | None


# Gives the file at a path of the store, if it is within a limit of bytes. Raises StoreError.
Fetch = Callable[[str, int], bytes]
# Raises StoreError.
ChainVerifier = Callable[[ChainJob, Fetch], Verified]


def verify_chain(job: ChainJob, fetch: Fetch) -> Verified:
    from tuf.api import exceptions
    from tuf.ngclient import Updater, UpdaterConfig

    now = datetime.fromtimestamp(job.now, UTC)
    try:
        config = UpdaterConfig(targets_max_length=layout.METADATA_LIMIT)
        updater = Updater(job.folder, "metadata", fetcher=_tuf_fetcher(fetch), config=config, bootstrap=job.root)
        # Expiry goes by one clock, which is that of whoever judges the view later.
        updater._trusted_set.reference_time = now
        info = updater.get_targetinfo(job.target)
    except exceptions.DownloadHTTPError as error:
        raise StoreError(str(error)) from None
    except exceptions.ExpiredMetadataError as error:
        raise StoreError(
            f"The signatures in {job.location} have expired ({error}) by this device's clock, which reads "
            f"{now:%Y-%m-%d %H:%M} UTC. Correct the clock, or run `fieldmodel store refresh`."
        ) from None
    except exceptions.BadVersionNumberError:
        raise replayed(job.location) from None
    except exceptions.UnsignedMetadataError as error:
        raise StoreError(
            f"The metadata in {job.location} has a wrong signature ({error}), and was not used. "
            "Check that the root file belongs to this store."
        ) from None
    except exceptions.RepositoryError as error:
        raise StoreError(
            f"The metadata in {job.location} is damaged ({error}), and was not used. Run `fieldmodel store verify`."
        ) from None
    return Verified(updater._trusted_set.root.version, Blob(info.hashes["sha256"], info.length) if info else None)


def replayed(location: str) -> StoreError:
    return StoreError(
        f"The metadata in {location} is older than what this device has already seen, "
        "and was not used. A cache, a mirror or a stick may be out of date. If the store was restored from a backup, "
        "its publisher must run `fieldmodel store recover`."
    )


def _tuf_fetcher(fetch: Fetch) -> Any:
    from tuf.api.exceptions import DownloadHTTPError
    from tuf.ngclient import FetcherInterface

    class Fetcher(FetcherInterface):
        def _fetch(self, url: str) -> Iterator[bytes]:
            yield self.download_bytes(url, layout.METADATA_LIMIT)

        # The default goes through a temporary file.
        def download_bytes(self, url: str, max_length: int) -> bytes:
            try:
                return fetch(url, max_length)
            except (Missing, Denied) as error:
                raise DownloadHTTPError(str(error), 404) from None

    return Fetcher()


class _Wanted(msgspec.Struct, tag="wanted"):
    path: str
    limit: int


class _Fetched(msgspec.Struct):
    """The file is the frame's body."""

    absence: str | None = None
    tensors: list[frames.TensorHeader] = []


class _Verdict(msgspec.Struct, tag="verdict"):
    verified: Verified | None = None
    problem: str = ""


def verify_in_child(loop: asyncio.AbstractEventLoop, job: ChainJob, fetch: Fetch, *, confined: bool) -> Verified:
    """It blocks, so it is for another thread than that of `loop`, which owns the child."""

    async def start() -> Child:
        return start_child("_verify", job, Sandbox((), job.folder, confined, "low", oom_score=1000))

    child = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        verdict = _answer_until_verdict(child.channel, fetch)
    finally:
        asyncio.run_coroutine_threadsafe(child.stop(), loop).result()
        child.channel.close()
    if verdict is None:
        raise StoreError(f"The metadata in {job.location} was not verified: the verifier {child.describe_exit()}.")
    if verdict.verified is None:
        raise StoreError(verdict.problem)
    return verdict.verified


def _answer_until_verdict(channel: Connection, fetch: Fetch) -> _Verdict | None:
    decoder = frames.Decoder[_Wanted | _Verdict](_Wanted | _Verdict, max_body=0)
    with suppress(ConnectionError):
        while frame := decoder.read(channel.recv):
            if isinstance(frame.header, _Verdict):
                return frame.header
            try:
                data = fetch(frame.header.path, frame.header.limit)
            except (Missing, Denied) as error:
                frames.send(channel, _Fetched(str(error)))
            else:
                frames.send(channel, _Fetched(), {"": Tensor("uint8", (len(data),), data)})
    return None


def main(job: ChainJob, channel: Connection) -> None:
    """The child's life."""
    try:
        verdict = _Verdict(verify_chain(job, partial(_ask_for, channel)))
    except StoreError as error:
        verdict = _Verdict(problem=str(error))
    frames.send(channel, verdict)


def _ask_for(channel: Connection, path: str, limit: int) -> bytes:
    frames.send(channel, _Wanted(path, limit))
    frame = frames.Decoder(_Fetched).read(channel.recv)
    if frame is None:
        raise ConnectionResetError
    if frame.header.absence is not None:
        raise Missing(frame.header.absence)
    return bytes(frame.tensors[""].data)
