"""Has a proved worker record the reference profile that drift is judged against."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from agent.errors import FieldmodelError
from agent.install.installer import ProvedBuild
from agent.ipc.frames import Frame, Reply, Request, Tensors
from agent.pool.worker import Outcome, Worker, WorkerLost
from model_contracts import drift
from model_contracts.drift import Profile

log = logging.getLogger(__name__)


async def record(proved: ProvedBuild, reference: Iterable[Tensors]) -> Profile | None:
    """Of these requests, or with none of the samples. None if the rows are too few, or made up."""
    for tensors in reference:
        await _ask(proved.worker, "refer", tensors)
    result = (await _ask(proved.worker, "profile", {})).header.result
    return None if result is None else msgspec.convert(result, Profile)


async def of_samples(proved: ProvedBuild) -> Profile | None:
    """A failure here says nothing against the release."""
    if proved.build.acceptance.samples is None:
        return None
    try:
        return await record(proved, ())
    except (FieldmodelError, msgspec.ValidationError) as error:
        log.warning("The samples could not be measured, so drift will not be known. %s", error)
        return None


async def add_to_build(folder: Path, published: Profile | None, proved: ProvedBuild) -> None:
    """Before it is sealed. A release with no profile of this edition gets one from its samples, if it can."""
    profile = published if published and published.format == drift.FORMAT else await of_samples(proved)
    if profile:
        (folder / drift.PROFILE_FILE).write_bytes(msgspec.json.encode(profile))
    # Whatever fails here fails again when the worker is live, and is reported then.
    with suppress(FieldmodelError):
        await _ask(proved.worker, "rehearse", {})


async def _ask(worker: Worker, op: str, tensors: Tensors) -> Frame[Reply]:
    answer: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
    worker.submit(Request(op), tensors, answer.set_result)
    outcome = await asyncio.shield(answer)
    if isinstance(outcome, WorkerLost):
        raise outcome
    outcome.header.raise_error()
    return outcome
