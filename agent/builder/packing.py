"""Turns a model folder into the contents of a release: contents.json and its blobs.

A checked release is built twice. First the model is built from the whole folder, to see which files and tensors it
reads and what it answers, and only those are published. Then the release itself goes through the pipeline as on a
device, which shows that nothing is missing. The first build has a child process to itself, so that what the model's
code left in memory cannot make up for a missing file.

An unchecked release runs none of the model's code, and so holds all that the model could need.
"""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import msgspec
import tensorflow as tf
from tensorflow.python.lib.io.file_io import FileIO

from agent.builder.checks.constant import gives_one_answer
from agent.builder.checks.network import NetworkSubject
from agent.builder.checks.probes import probe_model
from agent.builder.checks.table import check_model
from agent.builder.contents import (
    ModelNeeds,
    ignored_files,
    named_files,
    recorded_samples,
    refuse_other_case,
    write_contents,
)
from agent.builder.context import BuildContext, Report, Weights
from agent.builder.folder import Folder, refuse_pointer
from agent.builder.forked import in_child
from agent.builder.pipeline import build_release, make_network
from agent.builder.samples import SampleArrays, read_samples, sampled_inputs
from agent.builder.sources.code import entry
from agent.builder.sources.keras.detection import may_be_old
from agent.builder.sources.signatures import declared_inputs
from agent.builder.sources.table import split_model
from agent.builder.sources.weights import SplitModel
from agent.ipc.jobs import BLOBS_FOLDER, BUILD_FOLDER, CONTENTS_FILE, Done, Stage
from model_contracts.errors import ContractError
from model_contracts.folder import read_config
from model_contracts.release import OLD_KERAS
from model_contracts.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec

_WARNINGS_FILE = "warnings.json"


def pack(path: Path, out: Path, work: Path, check: bool, exports: Sequence[str], report: Report) -> Done:
    report(Stage("read"))
    write = functools.partial(_write_contents, path, out, work, check)
    if not check:
        return write(report)
    done = in_child(write, report)
    warnings = msgspec.json.decode((work / _WARNINGS_FILE).read_bytes(), type=list[str])
    build_release(out / CONTENTS_FILE, out / BLOBS_FOLDER, out / BUILD_FOLDER, work, exports, report, warnings)
    return done


def _write_contents(path: Path, out: Path, work: Path, check: bool, report: Report) -> Done:
    config = read_config(path)
    folder = Folder(path, work)
    named = named_files(folder, config)
    folder.mirror(work / "folder")
    weights = Weights()
    context = BuildContext(config, work / "folder", weights, work, report)
    model = split_model(folder, context)
    needs = _needs_by_running(model) if check else _possible_needs(model)
    needs.files |= named | model.named
    written = write_contents(folder, context, needs, model.skeletons, out)
    (work / _WARNINGS_FILE).write_bytes(msgspec.json.encode(context.warnings))
    return Done(
        ignored_variables=tuple(sorted({*weights.variables(), *model.dropped} - needs.tensors)),
        ignored_files=ignored_files(folder, written, model.consumed),
        checkpoint=model.checkpoint,
        gives_one_answer=needs.gives_one_answer,
    )


def _needs_by_running(model: SplitModel) -> ModelNeeds:
    folder = model.folder
    context = model.context
    if not context.config.graph.file:
        model.set_graph_keys(entry=entry.find_entry(context.config.graph, context.root))
    reads = _watch_reads(context.root, folder.path)
    try:
        network = make_network(context, functools.partial(_samples, model))
    except ContractError:
        # A pointer in the place of a data file explains the failure better than whatever it led to.
        for name in sorted(reads & set(folder.files)):
            refuse_pointer(folder.files[name], name)
        raise
    refuse_other_case(reads, folder.files, context.root)
    # Before the samples are read, since their file is not published.
    files = (reads & set(folder.files)) | set(network.plan.assets.values())
    given = _samples(model, network.signatures[0])
    checked = check_model(probe_model(NetworkSubject(network, context), given, context), context)
    signatures = [probed.signature for probed in checked.signatures.values()]
    tensors = set(context.weights.used)
    samples = recorded_samples(checked)
    return ModelNeeds(files, tensors, context.features, signatures, samples, gives_one_answer(checked))


def _possible_needs(model: SplitModel) -> ModelNeeds:
    folder = model.folder
    config = model.context.config
    is_saved_model = config.graph.file and config.graph.file not in folder.files
    if is_saved_model:
        files = set(folder.below(f"{config.graph.file}/assets"))
    else:
        files = {name for name in folder.files if name.endswith(".py")}
    features = set(model.features)
    if OLD_KERAS not in features and may_be_old(model.context):
        features.add(OLD_KERAS)
    outputs = tuple(TensorSpec(each.name) for each in config.outputs)
    signature = Signature(DEFAULT_SIGNATURE, tuple(declared_inputs(config)), outputs, state=config.state)
    declared = [signature] if config.inputs and config.outputs else []
    return ModelNeeds(files, set(model.context.weights.shapes), features, declared, _samples(model, signature))


def _samples(model: SplitModel, signature: Signature) -> dict[str, SampleArrays]:
    name = model.context.config.acceptance.samples
    if name is None:
        return {}
    inputs = sampled_inputs(signature, model.context.config.state)
    outputs = [spec.name for spec in signature.outputs]
    path = model.folder.find(name, "acceptance.samples")
    return {signature.name: read_samples(path, name, inputs, outputs, model.context.warnings)}


def _watch_reads(*roots: Path) -> set[str]:
    """From now until the process ends, add each file that is read below `roots` to the set that is returned."""
    seen: set[str] = set()

    def note(file: Any) -> None:
        if isinstance(file, str | bytes | os.PathLike):
            path = Path(os.path.abspath(os.fsdecode(file)))  # noqa: PTH100 - links must not be followed
            seen.update(path.relative_to(root).as_posix() for root in roots if path.is_relative_to(root))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        # Our own search through every source file does not count, and neither does opening a log.
        if event == "open" and not arguments[2] & os.O_WRONLY and not _is_search():
            note(arguments[0])

    def noting(original: Any) -> Any:
        @functools.wraps(original)
        def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
            note(arguments[0] if arguments else keywords.get("name", keywords.get("path")))
            original(self, *arguments, **keywords)

        return __init__

    sys.addaudithook(audit)
    # These open files from C++, where the hook cannot see.
    for kind in (FileIO, h5py.File, tf.saved_model.Asset):
        kind.__init__ = noting(kind.__init__)
    return seen


def _is_search() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("pathlib"):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == entry.__name__
