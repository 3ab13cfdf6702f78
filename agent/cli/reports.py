"""The options that name the reports location, and opening it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent.errors import FieldmodelError
from agent.settings.run import gather_access

if TYPE_CHECKING:
    from agent.store.backend import StoreWriter

REPORTS_OPTION = typer.Option(
    "--reports", metavar="LOCATION", help="Where devices write their reports.", envvar="FIELDMODEL_REPORTS"
)
ReportsCredentials = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Credentials to list and read the reports. Default: the store's.",
        envvar="FIELDMODEL_REPORTS_CREDENTIALS",
    ),
]


def open_reports(location: str, credentials: Path | None, flags: dict[str, Any]) -> "StoreWriter":
    from agent.store.folder import FolderStore
    from agent.telemetry.reports import open_location

    access = gather_access(flags)
    store = open_location(location, access, credentials or access.credentials)
    if isinstance(store, FolderStore) and not Path(store.location).is_dir():
        raise FieldmodelError(f"There is no folder {store.location}. Name the place that devices have as --reports.")
    return store
