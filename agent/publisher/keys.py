"""The key folder. Each command needs only some of its keys, so the rest can be kept elsewhere."""

from collections.abc import Collection
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from securesystemslib.signer import CryptoSigner

from agent.errors import FieldmodelError
from agent.host import files

FILES = {
    "root": "offline/root.key",
    "spare": "offline/root-spare.key",
    "publish": "publish.key",
    "rollout": "rollout.key",
}
ROOT_FILE = "root.json"
# Every root so far, with which a lost store can be made again for the devices that are out there.
_HISTORY = "history"
_PENDING = ".new"


class Keyring:
    def __init__(self, folder: Path, extra: Collection[Path] = ()) -> None:
        self.folder = folder
        paths = [path for name in FILES for path in (self.path(name), self._pending(name)) if path.exists()]
        self._signers = {signer.public_key.keyid: signer for signer in map(_load, [*paths, *extra])}

    @property
    def root_file(self) -> Path:
        return self.folder / ROOT_FILE

    def path(self, name: str) -> Path:
        return self.folder / FILES[name]

    def among(self, keyids: Collection[str]) -> list[CryptoSigner]:
        return [self._signers[keyid] for keyid in keyids if keyid in self._signers]

    def signer(self, keyids: Collection[str], name: str) -> CryptoSigner:
        if found := self.among(keyids):
            return found[0]
        if self.path(name).exists():
            raise FieldmodelError(
                f"The store does not trust {self.path(name)}. It was rotated out, or belongs to another store. "
                "Get the current key."
            )
        raise FieldmodelError(
            f"This needs {self.path(name)}, which is not there. If it is lost, run "
            f"`fieldmodel store rotate --replace {name}`."
        )

    def propose(self, name: str) -> CryptoSigner:
        """A new key, kept beside the one that it will replace. An interrupted command finds it there again."""
        if not self._pending(name).exists():
            for folder in (self.folder, self.path(name).parent):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            files.write(self._pending(name), CryptoSigner.generate_ed25519().private_bytes, 0o600)
        signer = _load(self._pending(name))
        self._signers[signer.public_key.keyid] = signer
        return signer

    def proposed(self) -> dict[str, str]:
        """Key ids by name."""
        return {name: _load(self._pending(name)).public_key.keyid for name in FILES if self._pending(name).exists()}

    def adopt(self, roots: Collection[tuple[int, bytes]], trusted: Collection[str]) -> None:
        """Make the newest of `roots` ours, with the proposed keys that it trusts."""
        files.make_folder(self.folder / _HISTORY)
        for version, data in roots:
            files.write(self.folder / _HISTORY / f"{version}.{ROOT_FILE}", data)
        files.write(self.root_file, max(roots)[1])
        for name, keyid in self.proposed().items():
            if keyid in trusted:
                files.replace(self._pending(name), self.path(name))
                files.sync(self.path(name).parent)

    def history(self) -> list[tuple[int, bytes]]:
        paths = (self.folder / _HISTORY).glob(f"*.{ROOT_FILE}")
        return sorted((int(path.name.partition(".")[0]), path.read_bytes()) for path in paths)

    def _pending(self, name: str) -> Path:
        return self.folder / (FILES[name] + _PENDING)


def _load(path: Path) -> CryptoSigner:
    try:
        return CryptoSigner(load_pem_private_key(path.read_bytes(), None))
    except OSError as error:
        raise FieldmodelError(f"Cannot read the key {path}: {error.strerror}.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise FieldmodelError(
            f"{path} is not a private key. It should be a file that `store init` wrote, such as {FILES['root']}."
        ) from None
