"""A small document that outlives a power cut, and the loss of either of its two copies.

Each copy is replaced atomically, one after the other, and holds a serial number and a hash of its body. So after a cut
at least one is whole, and a reader takes the newer of those that are.

Each copy ends in spare room. On a full disk it is overwritten where it lies, which is not atomic, but the other copy
is whole meanwhile. So a rollback is remembered even when no new file can be made.

The hash does not cover the format number. So a copy that claims a later format is believed only if the other is not
whole. Beside a whole copy it is either a flipped bit, or a later agent's write that was cut short and never acted on.
"""

import errno
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from agent.errors import FieldmodelError
from agent.host import files
from model_contracts.release import digest
from model_contracts.unknown_fields import encode_keeping_unknown

log = logging.getLogger(__name__)

FORMAT = 1
_SPARE_BYTES = 8192
_T = TypeVar("_T")


class _Envelope(msgspec.Struct):
    format: int
    serial: int = 0
    sha256: str = ""
    body: msgspec.Raw = msgspec.Raw(b"null")


class Document(Generic[_T]):
    def __init__(self, path: Path, kind: type[_T], *, keep_unknown: bool = False) -> None:
        """`keep_unknown` is for what cannot be fetched again: a later agent's fields then outlast a downgrade."""
        self._paths = (path, path.with_suffix(".copy.json"))
        self._kind = kind
        self._serial = 0
        self._keep_unknown = keep_unknown
        # If the last body had fields that this agent does not know: that body, and the value that was made of it.
        self._with_unknown: tuple[bytes, _T] | None = None
        # Whether `read` found the document there, but no whole copy of it.
        self.lost = False
        self._met_later_format = False

    def read(self) -> _T | None:
        """The newer of the whole copies. It mends the other."""
        copies = [copy for copy in map(self._read_copy, self._paths) if copy]
        if not copies:
            if self._met_later_format:
                raise FieldmodelError(
                    f"{self._paths[0]} was written by a newer fieldmodel. Upgrade, or use another --state."
                )
            self.lost = any(map(os.path.lexists, self._paths))
            return None
        self._serial, body, value = max(copies, key=lambda copy: copy[0])
        has_unknown = self._keep_unknown and body != msgspec.json.encode(value)
        self._with_unknown = (body, value) if has_unknown else None
        serials = [serial for serial, _, _ in copies]
        if serials != [self._serial, self._serial]:
            with suppress(OSError):
                self.write(value)
        return value

    def write(self, value: _T) -> None:
        self._serial += 1
        if self._with_unknown:
            last_body, last_value = self._with_unknown
            body = encode_keeping_unknown(last_body, last_value, value)
            self._with_unknown = (body, value)
        else:
            body = msgspec.json.encode(value)
        data = msgspec.json.encode(_Envelope(FORMAT, self._serial, digest(body), msgspec.Raw(body)))
        for path in self._paths:
            _write_copy(path, data)

    def _read_copy(self, path: Path) -> tuple[int, bytes, _T] | None:
        try:
            envelope = msgspec.json.decode(files.patiently(path.read_bytes), type=_Envelope)
            if envelope.format > FORMAT:
                self._met_later_format = True
                return None
            if digest(memoryview(envelope.body)) == envelope.sha256:
                return envelope.serial, bytes(envelope.body), msgspec.json.decode(envelope.body, type=self._kind)
        except FileNotFoundError:
            return None
        except PermissionError:
            raise FieldmodelError(f"This user may not read {path}. Run as its owner, or change that.") from None
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            pass
        log.warning("%s is damaged and was not used", path)
        return None


def _write_copy(path: Path, data: bytes) -> None:
    try:
        files.write(path, data + b" " * _SPARE_BYTES, 0o600)
    except OSError as error:
        room = path.stat().st_size if path.is_file() else 0
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or len(data) > room:
            raise
        files.overwrite(path, data.ljust(room))
