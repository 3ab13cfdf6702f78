"""Finds whether what is being published is in the store already, so that it need not become a new version.

The channel then ends up as it would have after a publish, with the old number in the place of a new one. That rules
out some releases that are the same: one that is older than the channel's stable release, since to go back is a change
of its own; and one whose record of breaking changes is not the one that a new version would get.
"""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from agent.publisher.catalog import Catalog
from agent.publisher.maintenance import fault_of
from agent.store import blobs
from agent.store.backend import Missing
from agent.store.transfer import CutShort, Damaged
from model_contracts import acceptance
from model_contracts.build import read_tensor
from model_contracts.drift import Profile
from model_contracts.errors import ContractError
from model_contracts.release import Contents, Manifest, Prebuilt, StoredTensor, UnsupportedRelease

# So many of a channel's withdrawn releases are looked at, the latest first.
_WITHDRAWN = 10


class Draft:
    """A release that has no version yet. `folder` holds its blobs."""

    def __init__(self, contents: Contents, folder: Path, prebuilt: Prebuilt | None) -> None:
        self._contents = contents
        self._folder = folder
        self._prebuilt = prebuilt
        self._name = contents.config.name

    def withdrawn_as(self, catalog: Catalog, channel: str) -> Manifest | None:
        """The same release, if it was taken back from the channel, and has not been published there again."""
        entry = catalog.entry(channel, self._name)
        if any(self._among(catalog, [ref.version for ref in entry.releases()])):
            return None
        return next(self._among(catalog, list(entry.withdrawn[-_WITHDRAWN:])), None)

    def twin(self, catalog: Catalog, channel: str, stable: Manifest | None, *, breaking: bool) -> Manifest | None:
        """A release that the channel can offer in its place. Its files may be damaged."""
        entry = catalog.entry(channel, self._name)
        offered = [ref.version for each in catalog.channels for ref in catalog.entry(each, self._name).releases()]
        oldest = entry.stable.version if entry.stable else 0
        versions = {*offered, *catalog.versions(self._name)[-1:]} - set(entry.withdrawn)
        found = self._among(catalog, [version for version in versions if version >= oldest])
        for manifest in sorted(found, key=lambda each: each.version != oldest):
            least_breaking = manifest.version if breaking else stable.last_breaking if stable else 0
            if manifest.last_breaking >= least_breaking and self._has_our_exports(manifest):
                return manifest
        return None

    def _among(self, catalog: Catalog, versions: list[int]) -> Iterator[Manifest]:
        for version in sorted(versions, reverse=True):
            try:
                if (self._name, version) in catalog.releases:
                    manifest = catalog.manifest(self._name, version)
                    if self._is_same(catalog, manifest):
                        yield manifest
            except CutShort:
                raise
            except (Missing, Damaged, UnsupportedRelease):
                continue

    def _is_same(self, catalog: Catalog, manifest: Manifest) -> bool:
        if _without_answers(manifest.contents) != _without_answers(self._contents):
            return False
        if not _is_same_reference(manifest.contents.profile, self._contents.profile):
            return False
        pairs = zip(_answers(self._contents), _answers(manifest.contents), strict=True)
        return all(ours == theirs or self._are_close(catalog, manifest, ours, theirs) for ours, theirs in pairs)

    def _are_close(self, catalog: Catalog, manifest: Manifest, ours: StoredTensor, theirs: StoredTensor) -> bool:
        """The answers that a publisher records differ in their last digits from one processor to another."""
        with tempfile.TemporaryDirectory(prefix="fieldmodel-") as partial:
            blobs.obtain(catalog.downloader, manifest, [theirs.blob], self._folder, Path(partial))
        got, want = (read_tensor(self._folder, each).to_array() for each in (ours, theirs))
        try:
            acceptance.compare(ours.name, got, want, acceptance.default_tolerance(want) / 2, "")
        except ContractError:
            return False
        return True

    def _has_our_exports(self, manifest: Manifest) -> bool:
        if self._prebuilt is None:
            return True
        if manifest.prebuilt is None or manifest.prebuilt.format != self._prebuilt.format:
            return False
        return {each.name for each in self._prebuilt.exports} <= {each.name for each in manifest.prebuilt.exports}


def is_sound(catalog: Catalog, manifest: Manifest) -> bool:
    """Reads every file of the release."""
    files = catalog.files_of(manifest.name, manifest.version)
    with tempfile.TemporaryDirectory(prefix="fieldmodel-") as scratch:
        return not any(fault_of(catalog.downloader, path, blob, Path(scratch, "file")) for path, blob in files.items())


def _is_same_reference(one: Profile | None, other: Profile | None) -> bool:
    """Its figures too differ a little from one processor to another."""
    if one is None or other is None:
        return one is other
    if one.rows != other.rows or len(one.distributions) != len(other.distributions):
        return False
    return all(
        ours.name == theirs.name
        and math.isclose(ours.mean, theirs.mean, rel_tol=1e-4, abs_tol=1e-3 * ours.spread + 1e-9)
        for ours, theirs in zip(one.distributions, other.distributions, strict=True)
    )


def _answers(contents: Contents) -> list[StoredTensor]:
    return [output for samples in contents.samples for output in sorted(samples.outputs, key=lambda each: each.name)]


def _without_answers(contents: Contents) -> tuple[object, ...]:
    """Without all that the publisher measures by running the model, but for the answers' names."""
    samples = tuple(replace(each, outputs=(), allowances=None) for each in contents.samples)
    return replace(contents, samples=samples).with_profile(None), [answer.name for answer in _answers(contents)]
