"""Packs a ready file into a release, and builds a release of one.

A release holds the file in pieces, as weights, so an update carries only those that changed, as deltas. A build puts
them together as its only export, and probes that on the file's own runtime.
"""

import contextlib
import functools
import shutil
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path, PurePosixPath

import msgspec
from msgspec.structs import replace

from agent.builder.blobs import Array, Arrays, Blobs
from agent.builder.checks.constant import gives_one_answer
from agent.builder.checks.probes import ProbedNetwork, ProbedSignature, probe_model
from agent.builder.checks.subject import Provenance, Subject
from agent.builder.checks.table import check_model
from agent.builder.contents import (
    ModelNeeds,
    describe,
    ignored_files,
    named_files,
    recorded_samples,
    stored_samples,
    unpack,
    write_contents,
)
from agent.builder.context import BuildContext, Report, Weights
from agent.builder.folder import Folder
from agent.builder.ready import allowances, overrides
from agent.builder.ready.model import Format, ReadyModel, ReadySignature
from agent.builder.samples import SampleArrays, read_samples, sampled_inputs
from agent.engines import Engine
from agent.engines.batching import bytes_in, select_rows
from agent.engines.layout import GUARDS_FILE, Guards, write_bindings
from agent.ipc.jobs import BLOBS_FOLDER, BUILD_FOLDER, CONTENTS_FILE, Done, Stage
from model_contracts.build import Export, write_build
from model_contracts.engines import EXPORTS
from model_contracts.errors import ContractError
from model_contracts.folder import read_config
from model_contracts.release import READY_FILES, Allowance, Contents
from model_contracts.state import paired

# LiteRT gains nothing from a batch of rows this large, and takes long to prepare for each new batch size.
_LARGE_ROW_BYTES = 16 << 10


class ReadySubject(Subject):
    """Writes the export, and runs it."""

    def __init__(self, model: ReadyModel, context: BuildContext, export: Path) -> None:
        self.format = format_of(context)
        self.runtime = EXPORTS[self.format.export].title
        self.is_quantized = model.is_quantized
        default, *others = overrides.overridden(model, context.config)
        self.ready = {each.signature.name: each for each in (overrides.with_state(default, model.lifted), *others)}
        self.signatures = [each.signature for each in self.ready.values()]
        self._export = export
        bindings = {name: each.binding for name, each in self.ready.items()}
        write_bindings(export, bindings)
        self.format.bind_twins(export, bindings)
        self.engine = self.format.load(export, self.signatures, False)

    def run(self, signature: str, inputs: Mapping[str, Array]) -> Arrays:
        return self.engine.run(signature, inputs)

    def random_nodes(self, signature: str) -> list[str]:
        return self.ready[signature].random_nodes

    def categories(self, signature: str) -> Mapping[str, Sequence[bytes | int]]:
        ready = self.ready[signature]
        known = {ready.aliases.get(name, name): values for name, values in ready.categories.items()}
        return {spec.name: known[spec.name] for spec in ready.signature.inputs if spec.name in known}

    def provenance(self, signature: str, output: str) -> Provenance:
        return self.ready[signature].outputs[output].provenance

    def advice(self) -> list[str]:
        if not self.is_quantized:
            return []
        return ["The model is quantised. If those are the float model's answers, set tolerance under [acceptance]."]

    def measure(self, probed: ProbedSignature) -> dict[str, Allowance]:
        if not probed.findings.repeatable:
            return {}
        plain: Engine | None = None
        with contextlib.suppress(ContractError):
            plain = self.format.load(self._export, [probed.signature], True)
        ready = self.ready[probed.signature.name]
        return allowances.measure(probed.recorded, ready, self.engine, plain, is_quantized=self.is_quantized)


def format_of(context: BuildContext) -> Format:
    """Each format's module is named after its suffix, and imports its runtime."""
    suffix = PurePosixPath(str(context.config.graph.file)).suffix.lower()
    found: Format = import_module(f"{__package__}{suffix}").FORMAT
    return found


def read_folder(path: Path, work: Path, report: Report) -> tuple[Folder, BuildContext, ReadyModel, list[str]]:
    """Also returns the files that went into the weights. The export is left in `work`/export."""
    config = read_config(path)
    overrides.refuse_other_keys(config.graph)
    folder = Folder(path, work)
    context = BuildContext(config, work / "folder", Weights(), work, report)
    consumed = format_of(context).split(folder, str(config.graph.file), context.weights)
    context.weights = _on_disk(context.weights, Blobs(work / "pieces"))
    return folder, context, _write_export(context, work / "export"), consumed


def _on_disk(weights: Weights, blobs: Blobs) -> Weights:
    """The checks load the model twice over, and the file that was split need not stay in memory as well."""
    stored = Weights()
    for name, shape in weights.shapes.items():
        stored.add(name, shape, functools.partial(blobs.array, blobs.put_array(name, weights.read(name))))
    return stored


def pack(path: Path, out: Path, work: Path, check: bool, report: Report) -> Done:
    report(Stage("read"))
    folder, context, model, consumed = read_folder(path, work, report)
    named = named_files(folder, context.config)
    context.config, made = overrides.completed(model, context.config, folder)
    named |= {output.labels for output in context.config.outputs if output.labels} - made.keys()
    detectors = [result.detector for view in context.config.signatures for result in view.results if result.detector]
    named |= {detector.labels for detector in detectors if detector.labels}
    context.warnings += model.warnings
    for name in (*named, *made):
        (context.root / name).parent.mkdir(parents=True, exist_ok=True)
        (context.root / name).write_bytes(made[name] if name in made else folder.files[name].read_bytes())
    subject = ReadySubject(model, context, work / "export")
    samples = _team_samples(folder, context, next(iter(subject.ready.values())))
    default, *others = subject.signatures
    signatures = [paired(default, context.config.state), *others]
    if check:
        checked, allowed = _check(subject, samples, context)
        signatures = [each.signature for each in checked.signatures.values()]
        samples = recorded_samples(checked)
        for name, given in samples.items():
            given.allowances = allowed[name]
    needs = ModelNeeds(named, set(context.weights.shapes), {READY_FILES, *context.features}, signatures, samples)
    contents = write_contents(folder, context, needs, made, out)
    done = Done(
        ignored_files=ignored_files(folder, contents, consumed), gives_one_answer=check and gives_one_answer(checked)
    )
    warnings = context.warnings
    if check:
        # The release is built as a device would build it, without a second copy of the model in memory.
        del subject, checked, context
        build_release(out / CONTENTS_FILE, out / BLOBS_FOLDER, out / BUILD_FOLDER, work, report, warnings)
    return done


def build_release(
    contents_file: Path, blobs_folder: Path, folder: Path, work: Path, report: Report, warnings: Iterable[str] = ()
) -> None:
    report(Stage("read"))
    contents = msgspec.json.decode(contents_file.read_bytes(), type=Contents)
    blobs = Blobs(blobs_folder)
    context = unpack(contents, blobs, work, report)
    export = format_of(context).export
    shutil.rmtree(folder, ignore_errors=True)
    subject = ReadySubject(_write_export(context, folder / export), context, folder / export)
    checked, _ = _check(subject, stored_samples(contents, blobs), context)
    report(Stage("export"))
    # Its own runtime is the reference, so there is nothing to guard against.
    (folder / export / GUARDS_FILE).write_bytes(msgspec.json.encode(dict.fromkeys(checked.signatures, Guards())))
    # The pieces are no variables that a user would know.
    context.weights.used.clear()
    write_build(folder, replace(describe(checked, contents, context, folder, warnings), exports=(Export(export),)))


def _write_export(context: BuildContext, export: Path) -> ReadyModel:
    export.mkdir(parents=True)
    return format_of(context).join(context.weights, export, str(context.config.graph.file))


def _team_samples(folder: Folder, context: BuildContext, served: ReadySignature) -> dict[str, SampleArrays]:
    name = context.config.acceptance.samples
    if name is None:
        return {}
    signature = served.signature
    inputs = sampled_inputs(signature, context.config.state)
    outputs = [spec.name for spec in signature.outputs]
    path = folder.find(name, "acceptance.samples")
    return {signature.name: read_samples(path, name, inputs, outputs, context.warnings, served.aliases)}


def _check(
    subject: ReadySubject, samples: Mapping[str, SampleArrays], context: BuildContext
) -> tuple[ProbedNetwork, dict[str, dict[str, Allowance]]]:
    """Also returns each signature's allowances: the publisher's, unless it did not run the model."""
    model = probe_model(subject, samples, context)
    allowed = {}
    for name, probed in model.signatures.items():
        recorded = samples[name].allowances if name in samples else None
        allowed[name] = subject.measure(probed) if recorded is None else recorded
        probed.findings = replace(
            probed.findings,
            least_tolerances={output: each.tolerance for output, each in allowed[name].items()},
            outliers={output: each.outliers for output, each in allowed[name].items() if each.outliers},
        )
        if subject.format.export == "litert":
            _run_large_rows_alone(probed)
    return check_model(model, context), allowed


def _run_large_rows_alone(probed: ProbedSignature) -> None:
    """Then no run holds two rows, so they are independent beyond doubt."""
    findings = probed.findings
    if not findings.rows_independent or findings.baked_batch:
        return
    if bytes_in(select_rows(probed.given.inputs, slice(1))) >= _LARGE_ROW_BYTES:
        probed.findings = replace(findings, baked_batch=1, probed_only=False)
