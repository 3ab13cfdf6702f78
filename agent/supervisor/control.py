"""What an operator can do to one model on this device."""

from msgspec.structs import replace

from agent import lifecycle
from agent.depot.ledger import Ledger
from agent.errors import FieldmodelError, InvalidInput, NotFound
from agent.rollout.source import Source
from agent.supervisor.keeper import Keeper


async def perform(op: str, keeper: Keeper, version: int | None, ledger: Ledger, source: Source) -> None:
    """Record it and set the keeper going."""
    if op == "rollback":
        _roll_back(keeper)
    elif op == "pin":
        _pin(keeper, version, ledger, source)
    elif op == "unpin":
        ledger.note(keeper.name, lambda record: replace(record, pin=None))
    else:
        _retry(keeper, version, ledger)
    # A rollback is no leave to fetch something newer outside the window.
    (keeper.wake if op == "rollback" else keeper.hurry)()
    await ledger.flush()


def _roll_back(keeper: Keeper) -> None:
    record = keeper.live.record
    # While its worker starts, a version is live only on record.
    if (live := keeper.live.offer or (record.live.offer if record.live else None)) is None:
        raise FieldmodelError(f"{keeper.name!r} has no live version to roll back.")
    older = [offer for offer in keeper.listing.offers if offer.version < live.version and not record.rejection(offer)]
    if not record.previous() and not older:
        raise FieldmodelError(
            f"Version {live.version} of {keeper.name!r} stays live, because there is no earlier one to go back to. "
            "Publish a better one, or pin another."
        )
    keeper.live.reject(live, "An operator rolled it back.")


def _pin(keeper: Keeper, version: int | None, ledger: Ledger, source: Source) -> None:
    if version is None:
        raise InvalidInput("Say which version to pin.")
    name, record = keeper.name, keeper.live.record
    here = [*(kept.offer for kept in record.kept()), *keeper.listing.offers]
    offer = next((offer for offer in here if offer.version == version), None) or source.find(name, version)
    if offer is None:
        known = ", ".join(map(str, sorted({offer.version for offer in here}))) or "none"
        raise NotFound(f"No version {version} of {name!r} is known here. At hand or on offer: {known}.")
    if rejection := record.rejection(offer):
        raise FieldmodelError(
            f"Version {version} was rejected here. {rejection.reason} "
            f"To pin it all the same, first run `fieldmodel retry {name} {version}`."
        )
    ledger.note(name, lambda record: replace(record, pin=offer))


def _retry(keeper: Keeper, version: int | None, ledger: Ledger) -> None:
    rejected = [rejection.offer for rejection in keeper.live.record.rejected]
    if not (offers := rejected[-1:] if version is None else [offer for offer in rejected if offer.version == version]):
        known = ", ".join(str(offer.version) for offer in rejected) or "none"
        raise NotFound(f"There is no such rejected version of {keeper.name!r}. Rejected here: {known}.")
    ledger.note(keeper.name, lambda record: lifecycle.forgiven(record, offers))
