"""The environment in which a model's Python runs, and the tracing of its errors to the team's own file and line.

The code runs as a script in its own folder would, with no arguments and no network. Paths from the trainer's machine
lead to the files of the same name in the folder.
"""

import contextlib
import math
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
import tf_keras
from keras.src.layers.preprocessing import index_lookup as keras3_lookup
from keras.src.utils import file_utils
from tf_keras.src.layers.preprocessing import index_lookup as keras2_lookup
from tf_keras.src.saving import saving_lib
from tf_keras.src.utils import data_utils

from agent.builder.context import BuildContext
from agent.builder.faults import is_device_fault, listed, summary
from agent.builder.folder import find_file
from agent.builder.sources.code.entry import likely_python, module_name
from agent.builder.sources.code.imports import PACKAGE, Importer
from agent.builder.sources.code.statements import first_cause
from agent.builder.sources.compat import libraries
from agent.builder.sources.compat.keras_behaviours import as_trained
from agent.builder.sources.compat.patches import Patches
from agent.builder.sources.compat.stubs import MissingLibrary, MissingModule, Stub
from model_contracts.config import Dialect
from model_contracts.errors import ContractError
from model_contracts.release import OLD_KERAS, OLD_SOURCE

_SKIPPED = "pretrained weights that are not downloaded"


@contextlib.contextmanager
def model_code(context: BuildContext, dialect: Dialect, keras3: bool = False) -> Iterator[Importer]:
    """Whatever the block raises becomes a ContractError, unless it is the device's fault."""
    is_python2 = (context.config.graph.python_version or likely_python(context.root)).startswith("2")
    importer = Importer(context.root, libraries.for_dialect(dialect, keras3), context.config.name, is_python2)
    paths = TrainerPaths(context)
    libraries.default_flags()
    Stub.misuses.clear()
    context.stage("import")
    arguments = sys.argv
    sys.argv = ["model"]
    try:
        with (
            contextlib.chdir(context.root),
            no_downloads(),
            portable_weights(),
            as_trained(context),
            paths.for_lookups(),
            importer,
        ):
            importer.builtins["open"] = paths.opener(importer.builtins["open"])
            yield importer
    except BaseException as error:
        if isinstance(error, ContractError) or is_device_fault(error):
            raise
        raise ContractError(_explain_at_line(first_cause(error, importer.skipped), context.root)) from error
    finally:
        sys.argv = arguments
        context.modules |= {module_name(file, context.root) for file in importer.files}
        context.lost_fraction |= importer.python2.lost_fraction
    if importer.is_old or importer.skipped:
        context.features.add(OLD_SOURCE)
    if importer.unknown:
        context.warnings.append(
            f"The model imports {listed(sorted(importer.unknown))}, which is missing but unused. "
            "If it is a helper that sets something up, copy it into the model folder."
        )
    if importer.extras:
        context.warnings.append(
            f"The model imports {listed(sorted(importer.extras))}, which a device may not have. Devices can be counted "
            "on for the standard library, numpy, TensorFlow, Keras and slim."
        )


def _explain_at_line(error: BaseException, root: Path) -> str:
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    # AutoGraph runs a rewritten copy of the code, and keeps the true places aside.
    rewritten = getattr(error, "ag_error_metadata", None)
    places += [(frame.filename, frame.lineno) for frame in reversed(getattr(rewritten, "translated_stack", ()))]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
    inside = [(Path(file).relative_to(root), line) for file, line in places if Path(file).is_relative_to(root)]
    own = [f"{file.as_posix()}, line {line}" for file, line in inside]
    what = _describe(error, getattr(rewritten, "cause_message", None))
    what = re.sub(rf"{re.escape(str(root))}[/\\]|\b{PACKAGE}\.", "", what)
    return f"{own[-1]}: {what}." if own else f"The model could not be built: {what}."


def _describe(error: BaseException, original: str | None) -> str:
    if isinstance(error, MissingModule | MissingLibrary):
        return error.msg
    if Stub.misuses:
        return Stub.misuses[-1].msg
    if isinstance(error, SystemExit):
        return (
            f"the code exits ({error.code!r}) instead of building the network. Put what only a script needs, "
            'such as required arguments, under `if __name__ == "__main__":`'
        )
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg.rstrip('.?')}"
    text = " ".join(original.split())[:700].rstrip(".") if original else summary(error)
    if isinstance(error, FileNotFoundError):
        return (
            f"{text}. Put the file in the model folder, and list it in graph.include. "
            "Hidden files, private keys and links that lead out of the folder are never published"
        )
    return text


class TrainerPaths:
    """Finds in the model folder the vocabularies that a model names by their paths on the trainer's machine."""

    def __init__(self, context: BuildContext) -> None:
        self._context = context
        # For each file of the folder, the trainer's path that it stands for.
        self._stands_for: dict[str, PureWindowsPath] = {}
        # By the clock that dates files, which runs behind `time.time`.
        marker = context.work / "model code started"
        # Not `touch`, whose first call a confined builder is told has worked.
        marker.write_bytes(b"")
        self._started = marker.stat().st_mtime_ns

    def find(self, written: str) -> str | None:
        root = self._context.root
        path = Path(written)
        is_inside = Path(os.path.normpath(root / path)).is_relative_to(root)
        # The model's code may have just written the file, and will do so on a device too.
        if os.path.isfile(path) and (is_inside or path.stat().st_mtime_ns >= self._started):  # noqa: PTH113
            return written
        name = find_file(written, root)
        if name is None:
            return None
        other = self._stands_for.setdefault(name, PureWindowsPath(written))
        if other != PureWindowsPath(written):
            raise ContractError(
                f"The model reads both {other.as_posix()!r} and {written!r}, but the folder has only {name}. "
                "Copy each there, in a folder named like the one that it was in."
            )
        self._context.features.add(OLD_KERAS)
        return str(root / name)

    def vocabulary(self, written: Any) -> str:
        found = self.find(os.fsdecode(written))
        if found is None:
            raise ContractError(
                f"The model reads the vocabulary {os.fsdecode(written)!r}, which is not in the model folder. "
                "Copy it there."
            )
        return found

    def opener(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """`open`, for source that reads its vocabulary itself."""

        def open(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
            is_absolute = isinstance(file, str | os.PathLike) and PureWindowsPath(file).root
            if is_absolute and "r" in mode and not Path(file).is_relative_to(self._context.root):
                file = self.find(os.fsdecode(file)) or file
            return original(file, mode, *arguments, **keywords)

        return open

    @contextlib.contextmanager
    def for_lookups(self) -> Iterator[None]:
        def set_vocabulary(original: Any, layer: Any, vocabulary: Any, *arguments: Any, **keywords: Any) -> None:
            if not isinstance(vocabulary, str):
                original(layer, vocabulary, *arguments, **keywords)
                return
            # Only a layer that comes from a saved configuration has a size before it has a vocabulary.
            saved_size = None if hasattr(layer, "lookup_table") else layer._frozen_vocab_size
            original(layer, self.vocabulary(vocabulary), *arguments, **keywords)
            if saved_size not in (None, layer._frozen_vocab_size):
                raise ContractError(
                    f"The model was saved with {saved_size} tokens in {vocabulary!r}, but the file of that name in the "
                    f"folder gives {layer._frozen_vocab_size}. Copy there the one that it was trained with."
                )

        def initializer(original: Any, table: Any, filename: Any, *arguments: Any, **keywords: Any) -> None:
            # A TF1 graph keeps the name, and its file is found when the network is assembled.
            if isinstance(filename, str | os.PathLike) and tf.compat.v1.executing_eagerly_outside_functions():
                filename = self.vocabulary(filename)
            original(table, filename, *arguments, **keywords)

        with Patches() as patches:
            for module in (keras2_lookup, keras3_lookup):
                patches.wrap(module.IndexLookup, "set_vocabulary", set_vocabulary)
            patches.wrap(tf.lookup.TextFileInitializer, "__init__", initializer)
            yield


@contextlib.contextmanager
def portable_weights() -> Iterator[None]:
    """Keras 2 joins the path of a layer's weights with the system's separator. The file may come from the other."""

    def get(original: Any, store: Any, path: str) -> Any:
        return original(store, path.replace("\\", "/")) or original(store, path.replace("/", "\\"))

    with Patches() as patches:
        patches.wrap(saving_lib.H5IOStore, "get", get)
        yield


@contextlib.contextmanager
def no_downloads() -> Iterator[None]:
    """Skips the pretrained weights that code would download, or load from a file that was left behind.

    The model's own weights replace those anyway.
    """
    # Passing weights=None instead would not do: some networks then leave out a scaling layer.
    with contextlib.ExitStack() as patches:
        for module, model in ((file_utils, keras.Model), (data_utils, tf_keras.Model)):
            patches.enter_context(mock.patch.object(module, "get_file", _skipping_fetch(module.get_file)))
            patches.enter_context(mock.patch.object(model, "load_weights", _skipping_load(model.load_weights)))
        patches.enter_context(mock.patch.object(tf_keras.utils, "get_file", data_utils.get_file))
        yield


def _skipping_fetch(original: Any) -> Any:
    def get_file(*arguments: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_weights = any(str(each).endswith((".h5", ".hdf5")) for each in (*arguments, *keywords.values()))
        return _SKIPPED if is_weights or "keras.src.applications." in caller else original(*arguments, **keywords)

    return get_file


def _skipping_load(original: Any) -> Any:
    def load_weights(self: Any, filepath: Any, *arguments: Any, **keywords: Any) -> Any:
        is_absent = str(filepath).endswith((".h5", ".hdf5")) and not Path(filepath).exists()
        if filepath is not _SKIPPED and not is_absent:
            return original(self, filepath, *arguments, **keywords)
        # If the model's own weights turn out not to replace these, it must not be served with random ones.
        for weight in self.weights if tf.executing_eagerly() else ():
            if tf.as_dtype(weight.dtype).is_floating:
                weight.assign(tf.fill(weight.shape, tf.constant(math.nan, weight.dtype)))
        return None

    return load_weights
