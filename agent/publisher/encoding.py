"""Compresses a release's blobs, whole and as deltas from the releases that devices are likely to hold."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from agent.errors import StoreError
from agent.host import files
from agent.store import blobs, codec
from agent.store.transfer import Downloader
from model_contracts.release import Blob, Contents, Encoding, Manifest, Prebuilt, StoredTensor
from model_contracts.tensors import STRING

# A delta must save this much to be worth its line in the manifest, which every device downloads.
_MIN_SAVING = 256
_MAX_SHARE = 0.95
_TRY_PLAIN_BELOW = 32 << 20


class Encoder:
    """Leaves each new object in `objects`, under its hash."""

    def __init__(self, contents: Contents, source: Path, work: Path, prebuilt: Prebuilt | None = None) -> None:
        self._source = source
        self._tensors = _tensors(contents, prebuilt)
        self._blobs = dict.fromkeys([*contents.blobs(), *(tensor.blob for tensor in self._tensors)])
        self.objects = work / "objects"
        self._bases = work / "bases"
        for folder in (self.objects, self._bases):
            folder.mkdir(exist_ok=True)

    def whole(self) -> list[Encoding]:
        widths = {tensor.blob: _width(tensor) for tensor in reversed(self._tensors)}
        encodings = []
        for blob in self._blobs:
            # Planes suit weights; repetitive values, such as pictures, do better as they are.
            choices = {widths.get(blob, 1)}
            if blob.size < _TRY_PLAIN_BELOW:
                choices.add(1)
            encodings.append(min((self._encode(blob, width) for width in choices), key=lambda e: e.stored.size))
        return encodings

    def deltas(self, downloader: Downloader, earlier: Sequence[Manifest], whole: Iterable[Encoding]) -> list[Encoding]:
        """From each earlier tensor of the same name, dtype and size, where that saves enough."""
        sizes = {encoding.of: encoding.stored.size for encoding in whole}
        made: dict[tuple[str, str], Encoding | None] = {}
        for manifest in earlier:
            before = {(t.name, t.dtype, t.blob.size): t.blob for t in _tensors(manifest.contents, manifest.prebuilt)}
            for tensor in self._tensors:
                blob = tensor.blob
                base = before.get((tensor.name, tensor.dtype, tensor.blob.size))
                if base is None or base == blob or sizes[blob.sha256] <= _MIN_SAVING:
                    continue
                if (blob.sha256, base.sha256) not in made:
                    made[blob.sha256, base.sha256] = self._delta(downloader, manifest, tensor, base)
        return [
            delta
            for delta in made.values()
            if delta and delta.stored.size < min(sizes[delta.of] * _MAX_SHARE, sizes[delta.of] - _MIN_SAVING)
        ]

    def _delta(self, downloader: Downloader, manifest: Manifest, tensor: StoredTensor, base: Blob) -> Encoding | None:
        try:
            blobs.obtain(downloader, manifest, [base], self._bases, self._bases)
        except StoreError:
            # Publishing again is how a damaged store is mended, so damage must not stop it.
            return None
        return self._encode(tensor.blob, _width(tensor), base.sha256)

    def _encode(self, blob: Blob, width: int, base: str | None = None) -> Encoding:
        out = self.objects / "next"
        codec.encode(self._source / blob.sha256, out, width, self._bases / base if base else None)
        stored = Blob(files.file_digest(out), out.stat().st_size)
        files.replace(out, self.objects / stored.sha256)
        return Encoding(blob.sha256, stored, codec.CODEC, width, base)


def _tensors(contents: Contents, prebuilt: Prebuilt | None) -> list[StoredTensor]:
    """With the exports' blobs as tensors, named so that each meets its counterpart in another release."""
    tensors = contents.tensors()
    if not prebuilt:
        return tensors
    tensors.append(StoredTensor("\0build", "uint8", (prebuilt.build.size,), prebuilt.build))
    for export in prebuilt.exports:
        # By size and order, not by file: a layer that is added must not shift all the others.
        seen = Counter[int]()
        width = 2 if export.name.endswith("fp16") else 4
        for blob in (blob for file in export.files for blob in file.blobs()):
            seen[blob.size] += 1
            shape = (blob.size if blob.size % width else blob.size // width,)
            tensors.append(StoredTensor(f"\0{export.name} {seen[blob.size]}", "", shape, blob))
    return tensors


def _width(tensor: StoredTensor) -> int:
    """The bytes in each of its numbers, or 1 if the codec has no use for that."""
    width, remainder = divmod(tensor.blob.size, math.prod(tensor.shape) or 1)
    return width if tensor.dtype != STRING and width in codec.WIDTHS and not remainder else 1


def download_size(manifest: Manifest, held: Iterable[Blob] = (), needed: Iterable[Blob] | None = None) -> int:
    """The bytes of blobs that a device fetches, given those that it holds. By default it needs what a builder does."""
    have = {blob.sha256 for blob in held}
    lacking = {blob.sha256 for blob in (manifest.contents.blobs() if needed is None else needed)} - have
    cheapest: dict[str, int] = {}
    for encoding in manifest.encodings:
        if encoding.of in lacking and (encoding.base is None or encoding.base in have):
            cheapest[encoding.of] = min(encoding.stored.size, cheapest.get(encoding.of, encoding.stored.size))
    return sum(cheapest.values())
