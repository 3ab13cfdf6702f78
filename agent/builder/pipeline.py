"""Turns the contents of a release into a build: source, graph, checks, exports.

The same code runs on the publisher's machine and on each device, so what passes `publish` builds alike in the field.

The build is written as soon as TensorFlow could serve it, and again after each later step. Stress cases and converters
can crash the process, hang or run out of memory, and what is on disk then is a whole build that says so.
"""

import shutil
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from agent.builder.blobs import Blobs
from agent.builder.checks.network import NetworkSubject
from agent.builder.checks.probes import probe_model
from agent.builder.checks.stress import stress_cases
from agent.builder.checks.table import check_model
from agent.builder.contents import describe, stored_samples, unpack
from agent.builder.context import BuildContext, Report
from agent.builder.exports.table import EXPORTERS, find_obstacle, write_export
from agent.builder.exports.tensorflow import export_tensorflow, reload_network, time_tensorflow
from agent.builder.graph.frozen import frozen_signatures
from agent.builder.graph.network import Network
from agent.builder.graph.table import assemble
from agent.builder.graph.writes import without_writes
from agent.builder.samples import SampleArrays
from agent.builder.sources.comparison import Samples
from agent.builder.sources.keras.selection import build_as_trained
from agent.builder.sources.table import source_of
from agent.host import usage
from agent.ipc.jobs import Stage
from model_contracts.build import CASES_FOLDER, Build, Export, read_build, write_build
from model_contracts.engines import EXPORTS
from model_contracts.errors import ContractError
from model_contracts.release import OLD_KERAS, Contents
from model_contracts.state import paired

_TENSORFLOW = "tensorflow"


def build_release(
    contents_file: Path,
    blobs_folder: Path,
    folder: Path,
    work: Path,
    wanted: Sequence[str],
    report: Report,
    warnings: Iterable[str] = (),
) -> None:
    """`wanted` names exports. `warnings` are those of packing, which the build keeps beside its own."""
    report(Stage("read"))
    contents = msgspec.json.decode(contents_file.read_bytes(), type=Contents)
    blobs = Blobs(blobs_folder)
    context = unpack(contents, blobs, work, report)
    samples = stored_samples(contents, blobs)

    network = make_network(context, lambda signature: samples)

    samples = _without_doubtful_answers(samples, contents, network, context)
    subject = NetworkSubject(network, context)
    model = check_model(probe_model(subject, samples, context), context)
    network = network.with_signatures(list(model.signatures))
    timing = time_tensorflow(model)

    report(Stage("export"))
    shutil.rmtree(folder, ignore_errors=True)
    export_tensorflow(network, folder / _TENSORFLOW)
    obstacles = {name: find_obstacle(name, model) for name in wanted if name != _TENSORFLOW}
    exports = {name: _not_yet_made(name, obstacle) for name, obstacle in obstacles.items()}
    exports[_TENSORFLOW] = Export(_TENSORFLOW, timing=timing)
    cases = Blobs(folder / CASES_FOLDER)
    build = describe(model, contents, context, folder, warnings)
    write_build(folder, replace(build, exports=tuple(exports.values())))

    convertible = [name for name, obstacle in obstacles.items() if obstacle is None]
    if not convertible:
        return
    # From here on a crash, as of TensorFlow on some odd input, does not cost the release.
    report(Stage("convert"))
    build = replace(build, cases=(*build.cases, *stress_cases(model, network, cases, build.acceptance.tolerance)))
    subject.close()
    usage.give_back_memory()
    write_build(folder, replace(build, exports=tuple(exports.values())))
    for name in convertible:
        if EXPORTERS[name].in_build:
            exports[name] = _try_export(name, network, build.of_graph(), folder / name)
            write_build(folder, replace(build, exports=tuple(exports.values())))


def convert(folder: Path, export: str, out: Path, report: Report) -> None:
    """Makes an export that the build in `folder` left pending. It has a process of its own, and may fail alone."""
    report(Stage("export"))
    build = read_build(folder).of_graph()
    network = reload_network(folder / _TENSORFLOW)
    write_export(frozen_signatures(network, build), export, out)


def make_network(context: BuildContext, samples: Samples) -> Network:
    """Reads the source and rewrites its graph. The samples are needed only to tell versions of Keras apart."""
    source = source_of(context)

    def build() -> Network:
        network = without_writes(assemble(source.read(context), context), context)
        network.signatures[0] = paired(network.signatures[0], context.config.state)
        return network

    network = build_as_trained(build, context, samples)
    # What the model's code made, and the first values of its variables.
    usage.give_back_memory()
    return network


def _without_doubtful_answers(
    samples: dict[str, SampleArrays], contents: Contents, network: Network, context: BuildContext
) -> dict[str, SampleArrays]:
    """Releases from earlier publishers can hold answers that this model, read rightly, does not give."""
    if context.old_behaviours and _was_run_as_recent_keras(contents):
        context.warnings.append("Its samples' answers are not used, since they go by a later Keras's meaning.")
        samples = {name: SampleArrays(given.inputs, truth=given.truth) for name, given in samples.items()}
    served = [each.name for each in network.signatures]
    if len(samples) > 1 and not samples.keys() <= set(served):
        # The publisher called a signature that writes, and may have recorded others' answers after that.
        samples = {name: given if name == served[0] else SampleArrays(given.inputs) for name, given in samples.items()}
    return samples


def _was_run_as_recent_keras(contents: Contents) -> bool:
    """Whether a publisher that knew nothing of old Keras ran the model. Only running it gives outputs their types."""
    if not contents.signatures or OLD_KERAS in contents.requires:
        return False
    return all(spec.dtype for spec in contents.signatures[0].outputs)


def _not_yet_made(name: str, obstacle: str | None) -> Export:
    """What the build says of an export if this process gets no further."""
    if obstacle:
        return Export(name, obstacle)
    if EXPORTERS[name].in_build:
        return Export(name, f"{EXPORTS[name].title}'s converter crashed, hung or ran out of memory.")
    return Export(name, "Its converter has not run.", pending=True)


def _try_export(name: str, network: Network, build: Build, folder: Path) -> Export:
    try:
        write_export(frozen_signatures(network, build), name, folder)
    except Exception as error:
        shutil.rmtree(folder, ignore_errors=True)
        traceback.print_exc()
        if isinstance(error, ContractError):
            return Export(name, str(error))
        # Short of memory, the model can still be served. Short of disk, the build should be tried again later.
        if isinstance(error, OSError):
            raise
        return Export(name, f"There was not enough memory to convert the model for {EXPORTS[name].title}.")
    return Export(name)
