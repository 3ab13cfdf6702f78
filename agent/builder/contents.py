"""The steps that are the same for every form of model: writing a release's contents, and starting a build from them."""

import fnmatch
import functools
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec
from msgspec.structs import replace

from agent.builder.blobs import Blobs
from agent.builder.checks.acceptance import sample_cases
from agent.builder.checks.probes import ProbedNetwork
from agent.builder.context import CONSTANT, OBJECT_GRAPH, BuildContext, Report, Weights
from agent.builder.folder import Folder, is_private_key, refuse_pointer
from agent.builder.samples import SampleArrays
from agent.builder.views import add_views, hook_files, hook_warnings, with_views
from agent.errors import DeviceFault
from agent.host.names import fault_in
from agent.ipc.jobs import BLOBS_FOLDER, CONTENTS_FILE, RELEASE_FOLDER
from model_contracts.build import CASES_FOLDER, FORMAT, Build
from model_contracts.config import ModelConfig
from model_contracts.errors import ContractError
from model_contracts.model_toml import CONFIG_FILE
from model_contracts.release import Contents, File, Samples
from model_contracts.tensors import Signature


@dataclass
class ModelNeeds:
    """What a release must hold for its model."""

    files: set[str]
    tensors: set[str]
    features: set[str]
    signatures: list[Signature]
    # By signature name.
    samples: dict[str, SampleArrays]
    gives_one_answer: bool = False


def named_files(folder: Folder, config: ModelConfig) -> set[str]:
    """Those that model.toml names, and the code of its hooks."""
    names = hook_files(config, folder.files)
    for output in config.outputs:
        if output.labels:
            folder.find(output.labels, f"outputs.{output.name}.labels")
            names.add(output.labels)
    for result in (result for view in config.signatures for result in view.results):
        if result.detector and result.detector.labels:
            folder.find(result.detector.labels, f"results.{result.name}.labels")
            names.add(result.detector.labels)
        # Anchors may be one of the graph's outputs instead.
        if result.detector and isinstance(result.detector.anchors, str) and result.detector.anchors in folder.files:
            names.add(result.detector.anchors)
    for pattern in config.graph.include:
        globs = (pattern, pattern.replace("**/", ""))
        found = folder.below(pattern) or [n for n in folder.files if any(fnmatch.fnmatchcase(n, g) for g in globs)]
        if not found:
            raise folder.absent(pattern, "graph.include")
        names.update(found)
    return names


def refuse_other_case(reads: Iterable[str], names: Iterable[str], root: Path) -> None:
    """On Windows the model's code finds a file by any case of its name. On a Linux device it would not."""
    spellings = {name.lower(): name for name in names}
    for read in sorted(reads):
        name = spellings.get(read.lower(), read)
        if name != read and (root / read).exists() and (root / read).samefile(root / name):
            raise ContractError(f"The model reads {read}, which on Linux is not the file {name}. Spell both alike.")


def recorded_samples(model: ProbedNetwork) -> dict[str, SampleArrays]:
    """With the model's answers wherever the team gave none."""
    samples = {}
    for name, each in model.signatures.items():
        probed = each.recorded
        answers = probed.answers | probed.given.outputs if probed.findings.repeatable else {}
        samples[name] = SampleArrays(probed.given.inputs, answers, probed.given.truth)
    return samples


def write_contents(
    folder: Folder, context: BuildContext, needs: ModelNeeds, made: Mapping[str, bytes], out: Path
) -> Contents:
    """`made` are files that take the place of the folder's own, or that it lacks."""
    blobs = Blobs(out / BLOBS_FOLDER)
    files = []
    for name in sorted({*needs.files, *made}):
        if name in made:
            files.append(File(name, blobs.put_bytes(made[name])))
        elif is_private_key(folder.files[name]):
            context.warnings.append(f"{name} holds a private key, so it is not published.")
        else:
            refuse_pointer(folder.files[name], name)
            files.append(File(name, blobs.put_file(folder.files[name])))
    contents = Contents(
        context.config,
        tuple(files),
        tuple(blobs.put_array(name, context.weights.read(name)) for name in sorted(needs.tensors)),
        tuple(_stored(name, given, blobs) for name, given in needs.samples.items()),
        tuple(needs.signatures),
        requires=("build", *sorted(needs.features)),
    )
    contents = with_views(contents)
    (out / CONTENTS_FILE).write_bytes(msgspec.json.encode(contents))
    return contents


def _stored(signature: str, given: SampleArrays, blobs: Blobs) -> Samples:
    return replace(blobs.put_samples(signature, given.inputs, given.outputs, given.truth), allowances=given.allowances)


def ignored_files(folder: Folder, contents: Contents, consumed: Iterable[str]) -> tuple[str, ...]:
    """`consumed` are those whose contents went into the weights."""
    taken = {CONFIG_FILE, contents.config.acceptance.samples, *consumed, *(file.path for file in contents.files)}
    return tuple(sorted({*folder.files, *folder.barred} - taken))


def unpack(contents: Contents, blobs: Blobs, work: Path, report: Report) -> BuildContext:
    for blob in contents.blobs():
        path = blobs.folder / blob.sha256
        if not path.is_file() or path.stat().st_size != blob.size:
            raise DeviceFault(f"The downloaded blob {blob.sha256[:12]} is absent or cut short. Download it again.")
    root = work / RELEASE_FOLDER
    root.mkdir()
    if fault := fault_in(file.path for file in contents.files):
        raise ContractError(f"The release cannot be unpacked here: {fault}. Rename that, and publish again.")
    for file in contents.files:
        inner = PurePosixPath(file.path)
        if inner.is_absolute() or ".." in inner.parts or not inner.parts:
            raise ContractError(f"The release has a file at {file.path!r}, which leads out of its folder.")
        (root / inner).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(blobs.folder / file.blob.sha256, root / inner)
    weights = Weights()
    for stored in contents.weights:
        weights.add(stored.name, stored.shape, functools.partial(blobs.array, stored))
    return BuildContext(contents.config, root, weights, work, report)


def stored_samples(contents: Contents, blobs: Blobs) -> dict[str, SampleArrays]:
    samples = {}
    for stored in contents.samples:
        truth = blobs.array(stored.truth) if stored.truth else None
        samples[stored.signature] = SampleArrays(
            blobs.arrays(stored.inputs), blobs.arrays(stored.outputs), truth, stored.allowances
        )
    return samples


def describe(
    model: ProbedNetwork, contents: Contents, context: BuildContext, folder: Path, warnings: Iterable[str]
) -> Build:
    """The build, as yet without exports. Its cases and hooks are written into `folder`."""
    used = context.weights.used - {OBJECT_GRAPH}
    build = Build(
        format=FORMAT,
        signatures=tuple(each.signature for each in model.signatures.values()),
        findings={name: each.findings for name, each in model.signatures.items()},
        exports=(),
        cases=tuple(sample_cases(model, Blobs(folder / CASES_FOLDER))),
        acceptance=context.config.acceptance,
        labels=model.labels,
        variables_used=tuple(sorted(name.removeprefix(CONSTANT) for name in used)),
        warnings=tuple(dict.fromkeys([*warnings, *context.warnings, *hook_warnings(contents, context.root)])),
    )
    return add_views(build, contents, context.root, folder)
