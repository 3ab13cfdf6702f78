"""Keeps bytes and tensors in a folder, each under its hash."""

import shutil
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from agent.host.files import file_digest
from model_contracts.build import load_arrays, read_array
from model_contracts.release import Blob, Samples, StoredTensor, digest
from model_contracts.tensors import Buffer, Tensor

Array = NDArray[Any]
Arrays = dict[str, Array]


class Blobs:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder

    def put_bytes(self, data: Buffer) -> Blob:
        blob = Blob(digest(data), len(data))
        (self.folder / blob.sha256).write_bytes(data)
        return blob

    def put_file(self, path: Path) -> Blob:
        name = file_digest(path)
        shutil.copyfile(path, self.folder / name)
        return Blob(name, path.stat().st_size)

    def put_array(self, name: str, array: Array) -> StoredTensor:
        tensor = Tensor.from_array(array)
        return StoredTensor(name, tensor.dtype, tensor.shape, self.put_bytes(tensor.data))

    def put_arrays(self, arrays: Arrays) -> tuple[StoredTensor, ...]:
        return tuple(self.put_array(name, array) for name, array in arrays.items())

    def put_samples(self, signature: str, inputs: Arrays, outputs: Arrays, truth: Array | None = None) -> Samples:
        stored_truth = None if truth is None else self.put_array("truth", truth)
        return Samples(signature, self.put_arrays(inputs), self.put_arrays(outputs), stored_truth)

    def array(self, stored: StoredTensor) -> Array:
        return read_array(self.folder, stored)

    def arrays(self, stored: tuple[StoredTensor, ...]) -> Arrays:
        return load_arrays(self.folder, stored)
