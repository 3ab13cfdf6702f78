"""The release format: a manifest, known by its hash, lists blobs by theirs. docs/formats.md describes it."""

import hashlib
import zlib
from collections.abc import Collection
from typing import Annotated, TypeVar

import msgspec
from msgspec.structs import replace

from model_contracts.config import ModelConfig
from model_contracts.drift import Profile
from model_contracts.errors import ContractError, suggest
from model_contracts.notes import ReleaseNotes
from model_contracts.shadow import ShadowConfig
from model_contracts.tensors import FREE, Signature, TensorSpec

FORMAT = 1
# Readers skip fields that they do not know. A field that changes what a release means must come with a new
# feature, listed in `Contents.requires`, so that an older agent waits for an upgrade instead of misreading it.
OLD_KERAS = "old-keras"
# The definition needs `node` names, Python 2's meanings, or a part of an old library that first came with these.
OLD_SOURCE = "old-source"
SHADOW = "shadow"
# The model is a .tflite or an .onnx file, which needs no TensorFlow.
READY_FILES = "ready-files"
DETECTIONS = "detections"
STREAMS = "streams"
FEATURES: frozenset[str] = frozenset(
    {"build", "images", "signatures", SHADOW, OLD_KERAS, OLD_SOURCE, READY_FILES, DETECTIONS, STREAMS}
)
_MAX_PROFILE_BYTES = 16 << 20

Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Size = Annotated[int, msgspec.Meta(ge=0)]


class UnsupportedRelease(ContractError):
    """The release needs a newer agent."""


class Blob(msgspec.Struct, frozen=True):
    """Bytes, known by their SHA-256."""

    sha256: Digest
    size: Size


class File(msgspec.Struct, frozen=True):
    # Relative to the model folder, with forward slashes.
    path: str
    blob: Blob


class StoredTensor(msgspec.Struct, frozen=True):
    """A tensor whose blob is laid out like `Tensor.data`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    blob: Blob


class Allowance(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far another processor's answers may be from the publisher's. `build.Findings` explains the two."""

    tolerance: float = 0
    outliers: float = 0


class Samples(msgspec.Struct, frozen=True, omit_defaults=True):
    """Inputs to one signature, and the right answers if they are known."""

    signature: str
    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...] = ()
    truth: StoredTensor | None = None
    # Of a ready file that the publisher has run, by output name.
    allowances: dict[str, Allowance] | None = None

    def tensors(self) -> list[StoredTensor]:
        tensors = [*self.inputs, *self.outputs]
        if self.truth:
            tensors.append(self.truth)
        return tensors


class Contents(msgspec.Struct, frozen=True):
    """All that a builder needs of a model folder."""

    config: ModelConfig
    files: tuple[File, ...] = ()
    weights: tuple[StoredTensor, ...] = ()
    samples: tuple[Samples, ...] = ()
    # As built; if no model code was run, only as much as model.toml declares.
    signatures: tuple[Signature, ...] = ()
    requires: tuple[str, ...] = ("build",)
    # Deflated JSON, since every device downloads every manifest whole.
    packed_profile: bytes = b""

    @property
    def profile(self) -> Profile | None:
        """What drift is judged against. Without one that it can read, a device makes its own from the samples."""
        try:
            text = zlib.decompressobj().decompress(self.packed_profile, _MAX_PROFILE_BYTES)
            return msgspec.json.decode(text, type=Profile)
        except (zlib.error, msgspec.DecodeError):
            return None

    @property
    def was_run(self) -> bool:
        """By its publisher. Only that gives a ready file allowances, or another model's outputs their types."""
        if READY_FILES in self.requires:
            return any(samples.allowances is not None for samples in self.samples)
        return bool(self.signatures) and all(spec.dtype for spec in self.signatures[0].outputs)

    @property
    def widest_signatures(self) -> tuple[Signature, ...]:
        """The most that its build may serve. Only running a model tells whether a fixed batch size can be freed."""
        if self.was_run:
            return self.signatures
        return tuple(replace(each, inputs=tuple(map(_with_free_batch, each.inputs))) for each in self.signatures)

    def with_profile(self, profile: Profile | None) -> "Contents":
        return replace(self, packed_profile=zlib.compress(msgspec.json.encode(profile), 9) if profile else b"")

    def tensors(self) -> list[StoredTensor]:
        return [*self.weights, *(tensor for samples in self.samples for tensor in samples.tensors())]

    def blobs(self) -> list[Blob]:
        """Each blob once."""
        blobs = [file.blob for file in self.files] + [tensor.blob for tensor in self.tensors()]
        return list(dict.fromkeys(blobs))


def _with_free_batch(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=(FREE, *spec.shape[1:])) if spec.shape else spec


class Encoding(msgspec.Struct, frozen=True, omit_defaults=True):
    """One object in the store from which a blob can be had."""

    of: Digest
    stored: Blob
    codec: str
    # The size of one element, for splitting into byte planes.
    width: int = 1
    # For a delta, the blob that it is applied to.
    base: Digest | None = None


class ExportPiece(msgspec.Struct, frozen=True):
    # Its offset in the whole file.
    at: Size
    blob: Blob


class ExportFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """The file is `rest` with each piece put in at its offset."""

    path: str
    rest: Blob
    pieces: tuple[ExportPiece, ...] = ()

    def blobs(self) -> list[Blob]:
        return [self.rest, *(piece.blob for piece in self.pieces)]


class PrebuiltExport(msgspec.Struct, frozen=True):
    name: str
    files: tuple[ExportFile, ...]


class Prebuilt(msgspec.Struct, frozen=True):
    """What the publisher's builder made, for devices that cannot or would rather not build."""

    # Of the build.
    format: int
    # Its build.json, less the exports and the cases.
    build: Blob
    exports: tuple[PrebuiltExport, ...]


class Manifest(msgspec.Struct, frozen=True):
    format: int
    name: str
    version: int
    # Versions can be compared only within a lineage, since a store that is made anew counts from 1 again.
    lineage: str
    published: str
    contents: Contents
    encodings: tuple[Encoding, ...] = ()
    # The latest version, up to this one, that was published with --breaking; 0 if none was.
    last_breaking: int = 0
    prebuilt: Prebuilt | None = None
    notes: ReleaseNotes | None = None

    def hook_files(self) -> tuple[File, ...]:
        return self.contents.files if any(view.hooks for view in self.contents.config.signatures) else ()

    def prebuilt_blobs(self, names: Collection[str] | None = None) -> list[Blob]:
        """What a device needs in order to serve these exports, or all of them. Each blob once."""
        if self.prebuilt is None:
            return []
        found = [self.prebuilt.build, *(file.blob for file in self.hook_files())]
        found += (tensor.blob for samples in self.contents.samples for tensor in samples.tensors())
        for export in self.prebuilt.exports:
            if names is None or export.name in names:
                found += (blob for file in export.files for blob in file.blobs())
        return list(dict.fromkeys(found))

    def blobs(self) -> list[Blob]:
        return list(dict.fromkeys([*self.contents.blobs(), *self.prebuilt_blobs()]))


class Outline(msgspec.Struct, frozen=True):
    """What looking after a store needs of a manifest. No feature changes it: `encodings` names every stored object."""

    published: str
    encodings: tuple[Encoding, ...] = ()


class _Needs(msgspec.Struct):
    requires: tuple[str, ...] = ()


class _ManifestPreamble(msgspec.Struct):
    """The part of a manifest that no later format changes."""

    format: int
    contents: _Needs = msgspec.field(default_factory=_Needs)


Decoded = TypeVar("Decoded", Manifest, Outline)


def digest(data: bytes | bytearray | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.encode(manifest)


def decode_manifest(data: bytes) -> Manifest:
    return decode_as(data, Manifest)


def decode_as(data: bytes, kind: type[Decoded]) -> Decoded:
    try:
        preamble = msgspec.json.decode(data, type=_ManifestPreamble)
        missing = sorted(set(preamble.contents.requires) - FEATURES) if kind is Manifest else []
        if preamble.format > FORMAT:
            missing.insert(0, f"release format {preamble.format}")
        if missing:
            raise UnsupportedRelease(f"It needs {', '.join(missing)}, which this agent lacks. Upgrade fieldmodel.")
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise ContractError(f"The release's manifest is malformed: {error}.") from None


def with_shadow(contents: Contents, shadow: ShadowConfig | None) -> Contents:
    """Sets the release's shadow trial. An agent that knows no trials would skip it, so the release requires them."""
    outputs = list(dict.fromkeys(spec.name for signature in contents.signatures for spec in signature.outputs))
    if shadow and outputs:
        for output in shadow.outputs:
            if output.name not in outputs:
                advice = suggest(output.name, outputs)
                raise ContractError(f"model.toml: [shadow.outputs.{output.name}] names no output or result. {advice}")
    requires = [feature for feature in contents.requires if feature != SHADOW]
    if shadow:
        requires.append(SHADOW)
    return replace(contents, config=replace(contents.config, shadow=shadow), requires=tuple(requires))


def override_shadow(contents: Contents, wanted: bool | None) -> Contents:
    """Applies `--shadow` or `--no-shadow`. None leaves it to model.toml, whose [shadow] table holds for True too."""
    if wanted is None:
        return contents
    if not wanted:
        return with_shadow(contents, None)
    return with_shadow(contents, contents.config.shadow or ShadowConfig())
