"""Compares two releases as their callers would, with neither built. Labels are read from each one's own files."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from agent.publisher.catalog import Catalog
from agent.store import blobs
from agent.store.backend import Missing
from agent.store.transfer import CutShort, Damaged
from model_contracts.errors import ContractError
from model_contracts.interface import breaking_changes
from model_contracts.labels import LabelFile, labels_by_class
from model_contracts.release import Contents, File, Manifest
from model_contracts.tensors import TensorSpec
from model_contracts.text import decode_text

# By output name.
LabelFiles = Mapping[str, LabelFile]


def changes_between(
    old: Contents, old_files: LabelFiles | None, new: Contents, new_files: LabelFiles | None
) -> list[str]:
    """The changes that would break callers. Label files that are lost (None) are left for devices to compare."""
    # An output's size can settle how its file is numbered. Both files must be read alike, so both sizes or neither.
    old_specs = _known_outputs(old)
    new_specs = _known_outputs(new)
    known = old_specs.keys() & new_specs.keys()

    def labels(files: LabelFiles, specs: dict[str, TensorSpec]) -> dict[str, list[str]]:
        return {name: labels_by_class(file, specs[name] if name in known else None) for name, file in files.items()}

    try:
        old_labels = None if old_files is None else labels(old_files, old_specs)
    except ContractError:
        # An earlier fieldmodel took any lines, such as two with the same number.
        old_labels = None
    new_labels = None if new_files is None else labels(new_files, new_specs)
    return breaking_changes(old.signatures, new.widest_signatures, old_labels, new_labels)


def read_label_files(contents: Contents, folder: Path) -> LabelFiles:
    """`folder` holds the release's blobs."""
    return {
        output: LabelFile(decode_text((folder / file.blob.sha256).read_bytes(), file.path), file.path)
        for output, file in _labelled(contents).items()
    }


def fetch_label_files(catalog: Catalog, manifest: Manifest) -> LabelFiles | None:
    """None if they are lost, which must not block all later releases."""
    needed = [file.blob for file in _labelled(manifest.contents).values()]
    with tempfile.TemporaryDirectory(prefix="fieldmodel-") as work:
        held = Path(work, "blobs")
        partial = Path(work, "partial")
        held.mkdir()
        partial.mkdir()
        try:
            blobs.obtain(catalog.downloader, manifest, needed, held, partial)
            return read_label_files(manifest.contents, held)
        except CutShort:
            raise
        # An empty file could be published with --no-check.
        except (Missing, Damaged, ContractError):
            return None


def _labelled(contents: Contents) -> dict[str, File]:
    files = {file.path: file for file in contents.files}
    paths = {output.name: output.labels for output in contents.config.outputs}
    for view in contents.config.signatures:
        paths |= {view.labels_key(result): result.detector.labels for result in view.results if result.detector}
    return {name: files[path] for name, path in paths.items() if path in files}


def _known_outputs(contents: Contents) -> dict[str, TensorSpec]:
    return {spec.name: spec for signature in contents.signatures[:1] for spec in signature.outputs if spec.dtype}
