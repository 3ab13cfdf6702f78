"""Downloads a release's blobs into a folder, by the fewest bytes.

A blob is named by the hash of its contents. The manifest lists its encodings: one that stands alone, and deltas from
blobs of earlier releases. The smallest encoding whose base is in the folder is tried first.

Nothing is believed without its hash. A blob or a base that is already in the folder is hashed, the download is hashed
before it is decoded, and the decoded bytes are hashed before they take the blob's name. So a damaged base or a wrong
delta can cost a larger download, but can never give wrong weights.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from agent.host import files
from agent.store import codec, layout
from agent.store.backend import Denied, Missing
from agent.store.transfer import CutShort, Damaged, Downloader, Stopped
from model_contracts.release import Blob, Encoding, Manifest, UnsupportedRelease

# The blobs that some thread is obtaining.
_claimed: set[Path] = set()
_claims = threading.Condition()


def is_whole(folder: Path, sha256: str) -> bool:
    try:
        return files.file_digest(folder / sha256) == sha256
    except OSError:
        return False


def obtain(
    downloader: Downloader,
    manifest: Manifest,
    blobs: Iterable[Blob],
    folder: Path,
    partials: Path,
    stop: Callable[[], bool] = lambda: False,
) -> None:
    """Make `folder` hold each of `blobs`. Unfinished downloads wait in `partials` for the next call."""
    encodings: dict[str, list[Encoding]] = {}
    for encoding in sorted(manifest.encodings, key=lambda encoding: encoding.stored.size):
        if encoding.codec == codec.CODEC and encoding.width in codec.WIDTHS:
            encodings.setdefault(encoding.of, []).append(encoding)
    for blob in blobs:
        if stop():
            raise Stopped
        with _claim(folder / blob.sha256, stop):
            if is_whole(folder, blob.sha256):
                continue
            listed = encodings.get(blob.sha256, ())
            usable = [each for each in listed if each.base is None or is_whole(folder, each.base)]
            _obtain_one(downloader, blob, usable, folder, partials, stop)


@contextmanager
def _claim(path: Path, stop: Callable[[], bool]) -> Iterator[None]:
    """Models installed together may share a blob, and so its partial file, which the first to finish deletes."""
    with _claims:
        while path in _claimed:
            if stop():
                raise Stopped
            _claims.wait(0.2)
        _claimed.add(path)
    try:
        yield
    finally:
        with _claims:
            _claimed.remove(path)
            _claims.notify_all()


def _obtain_one(
    downloader: Downloader,
    blob: Blob,
    encodings: list[Encoding],
    folder: Path,
    partials: Path,
    stop: Callable[[], bool],
) -> None:
    if not encodings:
        raise UnsupportedRelease("It is compressed in a way that this agent lacks. Upgrade fieldmodel.")
    for encoding in encodings:
        path = layout.blob_path(encoding.stored)
        partial = partials / encoding.stored.sha256
        try:
            downloader.download(path, encoding.stored, partial, stop)
            try:
                with files.replacing(folder / blob.sha256) as out:
                    codec.decode(partial, out, encoding, blob, folder / encoding.base if encoding.base else None)
            except codec.Undecodable as error:
                files.delete(partial)
                raise Damaged(f"{path} does not decode ({error}). Publish the model again.") from None
        # The next encoding is larger. Try it if the store cannot supply this one, but not because the link is poor.
        except (Missing, Denied, Damaged) as error:
            if encoding is encodings[-1] or isinstance(error, CutShort):
                raise
        else:
            files.delete(partial)
            return
