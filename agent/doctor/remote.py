"""Checks of the store: whether it answers, whether it verifies, and the clock by which that is judged."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from agent.doctor.findings import CheckContext, Finding, from_error
from agent.errors import FieldmodelError, StoreError
from agent.host import conventions
from agent.host.threads import in_thread
from agent.state.document import Document
from agent.state.store import StateStore
from agent.store import layout
from agent.store.locations import open_reader
from agent.store.transfer import Downloader
from agent.store.trust import TrustedView, TrustState, Verifier, absent_channel, long_unchanged, read_root
from model_contracts.errors import ContractError, suggest
from model_contracts.folder import read_config

_T = TypeVar("_T")
_TIMEOUT_SECONDS = 40
_DAY = 86400
_EXPIRY_NOTICE = 14 * _DAY
_SET_CLOCK = f"Set it, as with `{conventions.SET_CLOCK}`. TLS, expiry and update windows depend on it."


def _with_timeout(work: Callable[[], _T]) -> _T:
    async def wait() -> _T:
        return await asyncio.wait_for(in_thread(work), _TIMEOUT_SECONDS)

    try:
        return asyncio.run(wait())
    except TimeoutError:
        raise StoreError(f"The store did not answer in {_TIMEOUT_SECONDS} s.") from None


def _downloader(context: CheckContext) -> Downloader:
    return Downloader(open_reader(context.settings.store or "", context.settings.access))


def store(context: CheckContext) -> Iterator[Finding]:
    settings = context.settings
    try:
        if settings.model:
            yield Finding("ok", f"{settings.model} holds the model {read_config(settings.model).name!r}.")
        elif settings.store:
            downloader = _downloader(context)
            _with_timeout(lambda: downloader.fetch(layout.TIMESTAMP, layout.METADATA_LIMIT))
            yield Finding("ok", f"{downloader.reader.location} answers.")
        else:
            yield Finding("skipped", "No store is known.")
    except (FieldmodelError, ContractError) as error:
        yield from_error(error, "Check the store's location, the network, `proxy` and the credentials.")


def trust(context: CheckContext, *, reachable: bool) -> Iterator[Finding]:
    settings = context.settings
    if not (settings.store and settings.root):
        yield Finding("skipped", "A model folder is not signed." if settings.model else "No store is known.")
        return
    try:
        saved, state_store = _saved_trust(settings.state)
        verifier = Verifier(read_root(settings.root), settings.channel, saved)
        context.signed_at = verifier.view.signed_at if verifier.view else None
        if not reachable:
            yield Finding("skipped", f"{settings.root} is a root file, but the store could not be asked.")
            return
        view = _with_timeout(lambda: verifier.refresh(_downloader(context), state_store.floors))
    except FieldmodelError as error:
        context.has_expired = "have expired" in str(error)
        yield from_error(error, "Check that `root` is the root.json of this store.")
        return
    context.signed_at = view.signed_at
    yield from _view_findings(view, settings.follow)


def _saved_trust(state: Path) -> tuple[TrustState | None, StateStore]:
    """Read from a copy, since reading these files may mend them, and only the daemon may write them."""
    with tempfile.TemporaryDirectory() as copy:
        for name in ("trust.json", "trust.copy.json", "state.json", "state.copy.json"):
            with suppress(OSError):
                shutil.copyfile(state / name, Path(copy, name))
        return Document(Path(copy, "trust.json"), TrustState).read(), StateStore(Path(copy, "state.json"))


def _view_findings(view: TrustedView, follow: tuple[str, ...]) -> Iterator[Finding]:
    models = [name for name, entry in view.channel.models.items() if entry.releases()]
    yield Finding("ok", f"The signatures are good. Channel {view.channel_name} has {', '.join(models) or 'no model'}.")
    if absent := absent_channel(view):
        yield from_error(absent, "Correct `channel`.")
    if unchanged := long_unchanged(view):
        yield Finding("warning", unchanged)
    for name in follow:
        if name not in models:
            yield Finding("failed", f"The channel has no model {name!r}. {suggest(name, models)}", "Correct `follow`.")
    if view.expires - time.time() < _EXPIRY_NOTICE:
        fix = "Have the publisher run `fieldmodel store refresh`, or updates stop then."
        yield Finding("warning", f"The signatures expire at {_shown(view.expires)}.", fix)


def clock(context: CheckContext) -> Iterator[Finding]:
    now = time.time()
    reads = f"It reads {_shown(now)}"
    if context.signed_at and now < context.signed_at - _DAY:
        yield Finding("failed", f"{reads}, before the store was signed at {_shown(context.signed_at)}.", _SET_CLOCK)
    elif now < Path(__file__).stat().st_mtime - _DAY:
        yield Finding("failed", f"{reads}, before this fieldmodel was made.", _SET_CLOCK)
    elif context.has_expired:
        yield Finding("warning", f"{reads}, by which the store's signatures have expired.", f"If wrong: {_SET_CLOCK}")
    else:
        yield Finding("ok", f"{reads}.")


def _shown(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC"
