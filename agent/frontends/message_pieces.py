"""A long gRPC message that is not held in one buffer, so that it can shrink as the tensors made from it grow.

Protobuf writes any negative whole number in ten bytes, so a message can be ten times its tensor. A piece that is full
of those is held deflated, which leaves under two bytes of each. That needs no knowledge of the message, and so is done
as it arrives, with nothing parsed.
"""

import zlib
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, cast

from agent.host import usage
from agent.ipc.tensor_buffer import TensorBuffer
from model_contracts.tensors import Buffer

# A shorter message is held whole.
LONG_MESSAGE = 1 << 19
_PIECE = 1 << 16
# How the ten bytes end, for any number of up to 32 bits.
_NEGATIVE = b"\xff\xff\xff\xff\x01"
_TRIM_BYTES = 1 << 19


class _Piece(NamedTuple):
    data: Buffer
    is_deflated: bool
    # Of the part that is still wanted.
    start: int
    end: int

    def view(self) -> memoryview:
        data = _inflate(cast(bytes, self.data)) if self.is_deflated else self.data
        return memoryview(data)[self.start : self.end]


@lru_cache(1)
def _inflate(data: bytes) -> bytes:
    """A piece is looked at once for each field that begins in it."""
    return zlib.decompress(data)


class MessagePieces:
    """Bytes that are added at the end, and then taken from the front. What has been read is let go."""

    def __init__(self, whole: Buffer = b"") -> None:
        self._pieces = deque([_Piece(whole, False, 0, len(whole))] if whole else [])
        self._size = len(whole)
        self._newest = bytearray()
        self._freed = 0

    def __len__(self) -> int:
        return self._size

    def add(self, data: Buffer) -> None:
        self._newest += data
        self._size += len(data)
        if len(self._newest) >= _PIECE:
            self.finish()

    def finish(self) -> "MessagePieces":
        """After the last `add`."""
        newest = self._newest
        if newest:
            is_deflated = 100 * newest.count(_NEGATIVE) > len(newest)
            self._pieces.append(
                _Piece(zlib.compress(newest, 1) if is_deflated else newest, is_deflated, 0, len(newest))
            )
            self._newest = bytearray()
        return self

    def peek(self, size: int) -> memoryview:
        """The first `size` bytes, or all that there are."""
        views = []
        for piece in self._pieces:
            views.append(piece.view()[:size])
            size -= len(views[-1])
            if not size:
                break
        return views[0] if len(views) == 1 else memoryview(b"".join(views))

    def take(self, size: int) -> "MessagePieces":
        """Split off the first `size` bytes, with no copy. Raises ValueError if there are fewer."""
        if size > self._size:
            raise ValueError
        taken = MessagePieces()
        taken._size = size
        self._size -= size
        while size:
            piece = self._pieces.popleft()
            if piece.end - piece.start > size:
                self._pieces.appendleft(piece._replace(start=piece.start + size))
                piece = piece._replace(end=piece.start + size)
            taken._pieces.append(piece)
            size -= piece.end - piece.start
        return taken

    def skip(self, size: int) -> None:
        self.take(size)
        self._freed += size
        # Memory that is given back takes time to get again, so that is not done for one buffer, which stays anyway.
        if self._freed > _TRIM_BYTES and len(self._pieces) > 1:
            self._freed = 0
            usage.trim_heap()

    def drain(self) -> Iterator[memoryview]:
        while self._pieces:
            view = self._pieces[0].view()
            yield view
            self.skip(len(view))

    def joined(self) -> memoryview:
        """All of it, which is a view if it lies in one piece."""
        if len(self._pieces) <= 1:
            return self.peek(self._size)
        data = TensorBuffer(self._size)
        for view in self.drain():
            data.add(view)
        return data.finish()
