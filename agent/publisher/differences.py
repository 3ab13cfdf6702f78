"""What changed between two releases of a model, for `store diff`. Neither is built."""

import difflib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from agent.publisher.catalog import Catalog
from agent.publisher.compatibility import changes_between, fetch_label_files
from agent.publisher.encoding import download_size
from agent.store import blobs
from agent.store.backend import Missing
from agent.store.transfer import CutShort, Damaged
from model_contracts.notes import ReleaseNotes
from model_contracts.release import Blob, Manifest

# Larger files, and longer differences, are only named.
_TEXT_BYTES = 256 << 10
_TEXT_LINES = 200


def between(catalog: Catalog, name: str, old_version: int, new_version: int) -> dict[str, Any]:
    old, new = (catalog.manifest(name, catalog.ref(name, version).version) for version in (old_version, new_version))
    old_files, new_files = ({file.path: file.blob for file in each.contents.files} for each in (old, new))
    files = _compared(old_files, new_files)
    texts = {path: _text_difference(catalog, old, new, old_files[path], new_files[path]) for path in files["changed"]}
    old_labels = fetch_label_files(catalog, old)
    new_labels = fetch_label_files(catalog, new)
    return {
        "name": name,
        "from": old.version,
        "to": new.version,
        "notes": _changed_values(*(msgspec.to_builtins(each.notes or ReleaseNotes()) for each in (old, new))),
        "settings": _changed_values(_settings(old), _settings(new)),
        "interface": _changed_values(_interface(old), _interface(new)),
        "breaking": changes_between(old.contents, old_labels, new.contents, new_labels),
        "weights": _compared(*({tensor.name: tensor for tensor in each.contents.weights} for each in (old, new))),
        "files": files,
        "text": {path: lines for path, lines in texts.items() if lines},
        "samples": _compared(_samples(old), _samples(new)),
        "update_bytes": download_size(new, old.contents.blobs()),
    }


def _compared(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, Any]:
    return {
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "changed": [name for name in new if name in old and new[name] != old[name]],
        "same": sum(new[name] == old.get(name) for name in new),
    }


def _changed_values(old: Any, new: Any) -> dict[str, list[Any]]:
    """The old and the new value, by dotted key. None is for one that is absent."""
    before = dict(_flattened(old, ""))
    after = dict(_flattened(new, ""))
    return {key: [before.get(key), after.get(key)] for key in before | after if before.get(key) != after.get(key)}


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    is_named_tables = isinstance(value, list | tuple) and all(isinstance(v, dict) and "name" in v for v in value)
    if is_named_tables:
        value = {table["name"]: {k: v for k, v in table.items() if k != "name"} for table in value}
    if isinstance(value, dict):
        for inner, member in value.items():
            yield from _flattened(member, f"{key}.{inner}" if key else inner)
    else:
        yield key, value


def _settings(manifest: Manifest) -> dict[str, Any]:
    exports = [export.name for export in manifest.prebuilt.exports] if manifest.prebuilt else []
    profile = manifest.contents.profile
    extras = {"prebuilt": exports, "reference_rows": profile.rows if profile else None}
    return dict(msgspec.to_builtins(manifest.contents.config)) | extras


def _interface(manifest: Manifest) -> dict[str, str]:
    return {
        f"{kind} {spec.name}" + (f" of {signature.name}" if place else ""): str(spec)
        for place, signature in enumerate(manifest.contents.signatures)
        for kind, specs in (("input", signature.inputs), ("output", signature.outputs))
        for spec in specs
    }


def _samples(manifest: Manifest) -> dict[str, object]:
    """Not the answers, which change with the weights."""
    return {
        f"{samples.signature}/{tensor.name}" if place else tensor.name: tensor
        for place, samples in enumerate(manifest.contents.samples)
        for tensor in (*samples.inputs, samples.truth)
        if tensor
    }


def _text_difference(catalog: Catalog, old: Manifest, new: Manifest, before: Blob, after: Blob) -> list[str]:
    """As `diff -u` prints it. Empty for a file that is not text, or that the store has lost."""
    if max(before.size, after.size) > _TEXT_BYTES:
        return []
    with tempfile.TemporaryDirectory(prefix="fieldmodel-") as work:
        held = Path(work, "blobs")
        held.mkdir()
        try:
            for manifest, blob in ((old, before), (new, after)):
                blobs.obtain(catalog.downloader, manifest, [blob], held, Path(work))
            texts = [(held / blob.sha256).read_text("utf-8") for blob in (before, after)]
        except CutShort:
            raise
        except (Missing, Damaged, UnicodeDecodeError):
            return []
    if any("\0" in text for text in texts):
        return []
    lines = list(difflib.unified_diff(texts[0].splitlines(), texts[1].splitlines(), lineterm="", n=2))[2:]
    return lines if len(lines) <= _TEXT_LINES else [*lines[:_TEXT_LINES], f"And {len(lines) - _TEXT_LINES} more lines."]
