r"""Makes ProgramData\fieldmodel a place that the service can trust.

Any user may make folders and files under ProgramData, and whoever owns a file may always change who can write to it.
A configuration or a state that someone planted there would have the service run their code. So nothing is taken over
unless it belongs to the administrators, the system, the service or whoever is installing, and links are refused.
"""

import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from agent.errors import FieldmodelError
from agent.host.windows import access, api, scm, users

assert sys.platform == "win32"

_SERVICE = users.service_sid(scm.NAME)
# In SDDL. Owned by the administrators; nothing inherited from above; all rights for them and the system.
_CLOSED = "O:BAD:P(A;OICI;FA;;;BA)(A;OICI;FA;;;SY)"
_SERVICE_READS = f"{_CLOSED}(A;OICI;FRFX;;;{_SERVICE})"
_SERVICE_WRITES = f"{_CLOSED}(A;OICI;FA;;;{_SERVICE})"
# Workers have the service's account at low integrity. This keeps them from reading the files that lie directly in the
# folder, among which are the credentials.
_NOT_FOR_WORKERS = "S:(ML;OINPIO;NRNW;;;ME)"


def prepare(folder: Path, writable: Sequence[Path]) -> None:
    """The service may read `folder`, and write only in the `writable` folders inside it."""
    folder.mkdir(exist_ok=True)
    _refuse_strangers(folder)
    access.write(folder, _SERVICE_READS + _NOT_FOR_WORKERS)
    # Again, since it was open to all until now.
    for path in _refuse_strangers(folder):
        access.write(path, "O:BA")
    for each in writable:
        each.mkdir(exist_ok=True)
        access.write(each, _SERVICE_WRITES)


def _refuse_strangers(folder: Path) -> list[Path]:
    """Returns what belongs to the installing user, who could otherwise change it later without elevation."""
    installer = api.as_in_sddl(api.own_sid())
    owners = {path: access.read(path).owner for path in _walk(folder)}
    for path, owner in owners.items():
        if owner not in ("BA", "SY", _SERVICE, installer):
            raise FieldmodelError(
                f"{path} belongs to another user ({owner}), so the service cannot trust it. Delete it, or, if you "
                f'trust what it holds, run `takeown /a /f "{path}"`. Then install again.'
            )
    return [path for path, owner in owners.items() if owner == installer]


def _walk(path: Path) -> Iterator[Path]:
    if path.lstat().st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT:
        raise FieldmodelError(f"{path} is a link, which the service cannot trust. Put the thing itself there.")
    yield path
    if path.is_dir():
        for child in path.iterdir():
            yield from _walk(child)
