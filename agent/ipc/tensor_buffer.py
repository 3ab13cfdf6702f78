"""Room in which the supervisor puts a tensor together. A large one lies in shared memory, and so needs no copy."""

import weakref

from agent.host import transport
from agent.ipc.lane import ALIGNMENT
from model_contracts.tensors import Buffer

# New shared memory must be faulted in by both processes, which is worth it only for the memory that it saves.
SHARED_FROM = 1 << 20

# By the id of the view that `finish` gave.
_DESCRIPTORS: dict[int, int] = {}


class TensorBuffer:
    def __init__(self, most: int) -> None:
        self.size = 0
        self._descriptor = None
        if most < SHARED_FROM:
            self.memory = memoryview(bytearray(most))
        else:
            self._descriptor, region = transport.create_region(most + ALIGNMENT, others_write=False)
            self.memory = memoryview(region)
            weakref.finalize(self, transport.close, self._descriptor).atexit = False

    def add(self, piece: Buffer) -> None:
        self.memory[self.size : self.size + len(piece)] = piece
        self.size += len(piece)

    def finish(self) -> memoryview:
        data = self.memory[: self.size]
        if self._descriptor is not None:
            _DESCRIPTORS[id(data)] = self._descriptor
            # It keeps us, and so the descriptor, for as long as the view lasts.
            weakref.finalize(data, self._forget, id(data)).atexit = False
        return data

    def _forget(self, key: int) -> None:
        del _DESCRIPTORS[key]


def descriptor_of(data: Buffer) -> int | None:
    """Of the shared memory at whose start it lies, if it came from a `TensorBuffer`."""
    return _DESCRIPTORS.get(id(data))
