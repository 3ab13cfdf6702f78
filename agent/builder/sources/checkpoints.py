"""Finds TensorFlow checkpoints by looking, since the `checkpoint` file often lies, and reads them."""

import contextlib
import functools
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from agent.builder.blobs import Array
from agent.builder.context import Weights
from agent.builder.faults import is_device_fault
from agent.builder.folder import Folder, refuse_pickle, refuse_pointer
from agent.engines.tensorflow import explain
from agent.host.files import link_or_copy
from model_contracts.errors import ContractError
from model_contracts.tensors import DTYPES

# The files of each checkpoint, by its prefix.
Checkpoints = dict[str, list[str]]

_PART = re.compile(r"(.*)(\.index|\.data-\d{5}-of-(\d{5}))")
_V1_SHARD = re.compile(r"(.*)(-\d{5}-of-\d{5})")
_V1_NAME = re.compile(r".*\.ckpt(-\d+)?")
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")


def find_checkpoints(folder: Folder) -> Checkpoints:
    found: Checkpoints = {}
    for name, path in folder.files.items():
        part = _PART.fullmatch(name)
        if part:
            found.setdefault(part[1], []).append(name)
        elif _V1_NAME.fullmatch(name) or _is_table(path):
            shard = _V1_SHARD.fullmatch(name)
            found.setdefault(shard[1] if shard else name, []).append(name)
    # Data sets have .index files too.
    return {
        prefix: names
        for prefix, names in found.items()
        if names != [f"{prefix}.index"] or _is_table(folder.files[names[0]]) or "ckpt" in prefix
    }


def _is_table(path: Path) -> bool:
    # A training run that is still going renames and deletes files.
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_TABLE_MAGIC)))
        return file.read() == _TABLE_MAGIC
    return False


def read_checkpoint(folder: Folder, prefix: str, names: list[str], weights: Weights, work: Path) -> None:
    for name in names:
        refuse_pointer(folder.files[name], name)
    pattern = _require_whole(folder, prefix, names)
    # TensorFlow reads a path as a pattern, so it is only ever shown plain names, relative to a folder of links.
    links = Path(tempfile.mkdtemp(dir=work))
    for name in names:
        link_or_copy(folder.files[name], links / f"saved{name.removeprefix(prefix)}")
    try:
        with contextlib.chdir(links):
            reader = tf.compat.v1.train.NewCheckpointReader(pattern)
        shapes = reader.get_variable_to_shape_map()
        for key, dtype in sorted(reader.get_variable_to_dtype_map().items()):
            if dtype.name in DTYPES or dtype == tf.bfloat16:
                read = functools.partial(_read, reader, links, pattern, key, dtype)
                # Damage shows only in the tensor that it hits, so each is read once, needed or not.
                read()
                weights.add(key, tuple(shapes[key]), read)
    except (tf.errors.OpError, RuntimeError, IndexError, ValueError) as error:
        if is_device_fault(error):
            raise
        shards = [name for name in names if ".data-" in name]
        index_is_damaged = "Unable to open table" in str(error)
        file = shards[0] if shards and not index_is_damaged else names[-1]
        reason = explain(error).replace("./saved", prefix)
        raise ContractError(
            f"The checkpoint {prefix or './'} is truncated or damaged (see {file}): {reason}. "
            "Copy all its files again from where it was saved."
        ) from None


def _require_whole(folder: Folder, prefix: str, names: list[str]) -> str:
    """Return the name by which TensorFlow finds the links."""
    parts = [part for part in map(_PART.fullmatch, names) if part]
    if not parts:
        refuse_pickle(folder.files[names[0]], names[0])
        return "./saved" if names == [prefix] else "./saved-?????-of-?????"
    count = max(int(part[3] or 1) for part in parts)
    for name in [f"{prefix}.index", *(f"{prefix}.data-{shard:05}-of-{count:05}" for shard in range(count))]:
        if name in folder.barred:
            raise folder.absent(name, "The checkpoint")
        if name not in names:
            raise ContractError(f"The checkpoint is incomplete: {name} is absent. Copy it into the folder.")
    return "./saved"


def _read(reader: Any, links: Path, pattern: str, key: str, dtype: Any) -> Array:
    with contextlib.chdir(links):
        try:
            value = reader.get_tensor(key)
        except tf.errors.UnimplementedError:
            # The reader cannot join the parts of a partitioned variable in a V1 checkpoint, but the operation can.
            with context.eager_mode():
                (value,) = tf.raw_ops.RestoreV2(
                    prefix=pattern, tensor_names=[key], shape_and_slices=[""], dtypes=[dtype]
                )
    return np.asarray(value, np.float32 if dtype == tf.bfloat16 else dtype.as_numpy_dtype)
