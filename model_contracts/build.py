"""A build: the folder that a builder writes and a worker loads. `build.json` describes it."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from model_contracts.config import Acceptance
from model_contracts.engines import WINOGRAD, EngineBenchmark, EngineChoice, Timing
from model_contracts.errors import ContractError
from model_contracts.release import Samples, StoredTensor
from model_contracts.tensors import Signature, Tensor, TensorSpec
from model_contracts.views import View

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# Also the edition of the rules by which a build is made and proved. A device makes an earlier one again.
FORMAT = 2
BUILD_FILE = "build.json"
# Holds the tensors of `Build.cases`, each under its hash.
CASES_FOLDER = "cases"
# Holds the release's files, if it has hooks.
HOOKS_FOLDER = "hooks"
# What engines compile for this device. It is the only part that a worker may write, and is not sealed.
CACHE_FOLDER = "cache"
# Beside a .tflite file: a list of the operators that would gain from Winograd's method, if there are any.
WINOGRAD_SUFFIX = ".winograd"
# Likewise, a list of the operators of each block that would gain from being fused.
FUSED_SUFFIX = ".fused"

_ALIGNMENT = 64


class Findings(msgspec.Struct, frozen=True):
    """What probing one signature showed. The defaults are the cautious answers."""

    repeatable: bool = True
    finite: bool = True
    # Each output has one row for each input row, and no row depends on another.
    rows_independent: bool = False
    # The only batch size that the graph takes, if there is just one.
    baked_batch: int | None = None
    # Probes alone speak for `rows_independent`, as in format 1, so no two requests may share a run.
    probed_only: bool = False
    # By output name: the default tolerance on the samples, which also holds for a case whose answers are smaller.
    least_tolerances: dict[str, float] = {}
    # By output name: the share of its values that may be beyond the tolerance. In a quantised model, the processor's
    # rounding decides close calls between classes or boxes.
    outliers: dict[str, float] = {}


class Export(msgspec.Struct, frozen=True):
    """The model in one engine's form, in the subfolder named after the engine; or why there is none."""

    # A key of `EXPORTS`.
    engine: str
    problem: str | None = None
    # Nothing is known against it, but its converter runs in a process of its own and has yet to.
    pending: bool = False
    # TensorFlow's, as the builder found it.
    timing: Timing | None = None


class Case(msgspec.Struct, frozen=True, omit_defaults=True):
    """Inputs, and the answers that an engine must give to them."""

    # Completes "differs from ...": "the samples", "TensorFlow on the samples", "TensorFlow at batch size 1".
    label: str
    samples: Samples
    # Its inputs were made to differ from the samples. An engine may turn it down, and outputs that are too
    # ill-conditioned to compare are left out.
    stress: bool = False
    # By output name, in the place of the usual ones.
    tolerances: dict[str, float] = {}
    # TensorFlow refuses these inputs.
    refused: bool = False

    @property
    def is_ordinary(self) -> bool:
        return bool(self.samples.outputs) and not self.stress


class Build(msgspec.Struct, frozen=True):
    format: int
    # As callers see them: a baked batch size shows as free if rows are independent.
    signatures: tuple[Signature, ...]
    # By signature name.
    findings: dict[str, Findings]
    exports: tuple[Export, ...]
    # The first is the release's own samples for the default signature.
    cases: tuple[Case, ...]
    acceptance: Acceptance
    # Of the default signature, by output name.
    labels: dict[str, list[str]] = {}
    variables_used: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # Where model.toml declares signatures, or there is state to hide: the declared signatures, and the signatures,
    # findings and labels of the graph itself.
    views: tuple[View, ...] = ()
    graph: "Build | None" = None
    # The exports are the publisher's, and were not made here.
    prebuilt: bool = False
    # Added by the device, once it has tried its engines.
    choice: EngineChoice | None = None

    def of_graph(self) -> "Build":
        """As engines and cases see it."""
        return replace(self.graph, cases=self.cases) if self.graph else self

    def labels_of(self, signature: str) -> dict[str, list[str]]:
        """By output name. They do not suit a result that is sorted, even one that keeps its source's name."""
        graph = self.graph or self
        view = next((view for view in self.views if view.name == signature), View(signature, signature))
        labels = graph.labels if view.of == graph.signatures[0].name else {}
        if not view.results:
            return labels
        sources = {result.name: result.of for result in view.results if result.kind == "tensor"}
        return {name: labels[source] for name, source in sources.items() if source and source in labels}


def read_build(folder: Path) -> Build:
    build = _as_written(folder)
    return _from_format_1(build) if build.format == 1 else build


def _as_written(folder: Path) -> Build:
    data = (folder / BUILD_FILE).read_bytes()
    try:
        build = msgspec.json.decode(data, type=Build)
        flagged = msgspec.json.decode(data, type=_FlaggedBuild).choice
    except msgspec.DecodeError as error:
        raise ContractError(f"{BUILD_FILE} is unreadable: {error}.") from None
    if build.format > FORMAT:
        raise ContractError(f"{BUILD_FILE} has format {build.format}, from a newer agent.")
    if build.choice and flagged and flagged.is_flagged:
        return replace(build, choice=_from_flags(build.choice, flagged))
    return build


class _FlaggedBenchmark(msgspec.Struct):
    winograd: bool = False


class _FlaggedChoice(msgspec.Struct):
    """Earlier agents recorded the Winograd engine as "litert" with these flags beside it."""

    for_one_thread: str | msgspec.UnsetType | None = msgspec.UNSET
    trials: tuple[_FlaggedBenchmark, ...] = ()
    winograd_allowed: bool = True
    winograd: bool = False

    @property
    def is_flagged(self) -> bool:
        """Later agents always write `for_one_thread`."""
        return self.for_one_thread is msgspec.UNSET


class _FlaggedBuild(msgspec.Struct):
    choice: _FlaggedChoice | None = None


def _from_flags(choice: EngineChoice, flags: _FlaggedChoice) -> EngineChoice:
    benchmarks: list[EngineBenchmark] = []
    for benchmark, flagged in zip(choice.benchmarks, flags.trials, strict=True):
        benchmarks.append(replace(benchmark, engine=WINOGRAD) if flagged.winograd else benchmark)
    choice = replace(choice, benchmarks=tuple(benchmarks))
    if flags.winograd_allowed and "litert" in choice.among:
        choice = replace(choice, among=(*choice.among, WINOGRAD))
    if not flags.winograd:
        return choice
    return replace(choice, engine=WINOGRAD) if choice.threads == 1 else replace(choice, for_one_thread=WINOGRAD)


def _from_format_1(build: Build) -> Build:
    """Correct as much of it as needs no builder."""
    labels = dict(build.labels)
    for spec in build.signatures[0].outputs:
        if spec.name in labels:
            labels[spec.name] = _parsed_again(labels[spec.name], spec)
    return replace(
        build,
        findings={name: replace(findings, probed_only=True) for name, findings in build.findings.items()},
        labels=labels,
        graph=build.graph and _from_format_1(build.graph),
    )


def _parsed_again(lines: list[str], output: TensorSpec) -> list[str]:
    """Format 1 kept each line of a label file whole, with any number in front of it."""
    # Its patterns take milliseconds of every start.
    from model_contracts.labels import LabelFile, labels_by_class

    with suppress(ContractError):
        labels = labels_by_class(LabelFile("\n".join(lines), output.name), output)
        # The builder saw to it that scores and lines are as many, and that must stay so.
        if labels != lines and (not output.holds_scores or len(labels) == len(lines)):
            return [label or str(number) for number, label in enumerate(labels)]
    return lines


def write_choice(folder: Path, choice: EngineChoice) -> None:
    write_build(folder, replace(_as_written(folder), choice=choice))


def write_build(folder: Path, build: Build) -> None:
    partial = folder / f"{BUILD_FILE}.partial"
    partial.unlink(missing_ok=True)
    partial.write_bytes(msgspec.json.encode(build))
    partial.replace(folder / BUILD_FILE)


def read_tensor(blobs: Path, stored: StoredTensor) -> Tensor:
    return Tensor(stored.dtype, stored.shape, (blobs / stored.blob.sha256).read_bytes())


def read_array(blobs: Path, stored: StoredTensor) -> "Array":
    """It is aligned as TensorFlow's own tensors are, so that a session takes it without a copy."""
    import numpy as np

    with (blobs / stored.blob.sha256).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        room = np.empty(size + _ALIGNMENT, np.uint8)
        data = room[-room.ctypes.data % _ALIGNMENT :][:size].data
        length = file.readinto(data)
    return Tensor(stored.dtype, stored.shape, data[:length].toreadonly()).to_array()


def load_arrays(blobs: Path, stored: Iterable[StoredTensor]) -> "dict[str, Array]":
    return {each.name: read_array(blobs, each) for each in stored}
