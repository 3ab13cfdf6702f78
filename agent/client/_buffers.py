"""Arrays in shared memory, which a lane passes to a worker without a copy.

An array is known by its address, so any view of a buffer is recognised, whichever library made it. A buffer belongs to
the process and to no client, lane or worker: each lane shares it when it first sends from it, so it outlasts them all.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agent.errors import InvalidInput
from agent.host import transport
from agent.ipc.frames import MAX_BODY
from agent.ipc.lane import ALIGNMENT, MAX_MESSAGE
from model_contracts.tensors import ITEM_SIZES, MAX_RANK

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from model_contracts.tensors import Array


class SharedBuffer:
    """It does not keep the memory alive. Only the caller's arrays do."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self.descriptor = descriptor
        self.start = start
        self.end = start + size
        self.is_freed = False

    def free(self) -> None:
        self.is_freed = True
        BUFFERS.discard(self)
        transport.close(self.descriptor)


BUFFERS: set[SharedBuffer] = set()
# By input name: the buffer that it lies in, and its offset there.
BufferPlaces = dict[str, tuple[SharedBuffer, int]]


def new_buffer(shape: int | Sequence[int], dtype: DTypeLike) -> Array:
    import numpy as np

    try:
        kind = np.dtype(dtype)
        sizes = np.broadcast_shapes(shape)
    except (TypeError, ValueError) as error:
        raise InvalidInput(
            f"A buffer takes a shape and a dtype, such as (1, 1080, 1920, 3), 'uint8': {error}"
        ) from None
    if kind.name not in ITEM_SIZES or not kind.isnative:
        raise InvalidInput(f"A buffer cannot hold {kind}. Use one of: {', '.join(ITEM_SIZES)}.")
    size = math.prod(sizes) * kind.itemsize
    if size > MAX_BODY or len(sizes) > MAX_RANK:
        raise InvalidInput(f"A buffer has at most {MAX_BODY} bytes and {MAX_RANK} axes. Ask for several smaller ones.")
    descriptor, memory = transport.create_region(size + ALIGNMENT, others_write=False)
    array: Array = np.ndarray(sizes, kind, memory)
    buffer = SharedBuffer(descriptor, array.__array_interface__["data"][0], size)
    # Every view keeps this array alive. It is freed before its memory is, and so before the address is another's.
    weakref.finalize(array, buffer.free).atexit = False
    BUFFERS.add(buffer)
    return array


def find_places(arrays: Mapping[str, Any]) -> BufferPlaces:
    """Of those arrays that are large, and lie in a buffer just as they are sent."""
    import numpy as np

    places = {}
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.nbytes < MAX_MESSAGE or not array.flags.c_contiguous:
            continue
        if array.dtype.kind not in "fiub" or not array.dtype.isnative:
            continue
        start = array.__array_interface__["data"][0]
        # A copy, since another thread may make or free one meanwhile.
        for buffer in BUFFERS.copy():
            if buffer.start <= start and start + array.nbytes <= buffer.end:
                places[str(name)] = buffer, start - buffer.start
    return places
