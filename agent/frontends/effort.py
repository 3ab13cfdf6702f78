"""Estimates what a conversion would cost, so that `Offload` can keep long ones off the event loop.

The unit is the time that one JSON value takes. `protobuf.effort_of` does the same for gRPC messages.
"""

import math
from collections.abc import Collection, Sequence

from agent.errors import TooLarge
from model_contracts.tensors import Tensor

MAX_JSON_BYTES = 128 << 20
# Text and raw bytes cost about one unit for this many.
_BYTES_PER_UNIT = 50
_SAMPLED_PAST = 1 << 20
# A prime, so that rows of one length do not fall in step with it.
_STRIDE = 251


def check_json_size(size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise TooLarge(f"The JSON is more than {MAX_JSON_BYTES} bytes. Use a binary protocol.")


def of_json(body: memoryview) -> int:
    check_json_size(len(body))
    stride = _STRIDE if len(body) > _SAMPLED_PAST else 1
    sample = bytes(body[::stride])
    values = stride * (sample.count(b",") + sample.count(b"["))
    return values + len(body) // _BYTES_PER_UNIT


def rows_within(effort: int, tensors: Sequence[Tensor]) -> int:
    """How many of their rows take that much, on average."""
    return effort * tensors[0].shape[0] // max(of_tensors(tensors), 1)


def of_tensors(tensors: Collection[Tensor]) -> int:
    # An empty tensor still costs a list for each row, so sizes of 0 are left out.
    return sum(math.prod(filter(None, tensor.shape)) + len(tensor.data) // _BYTES_PER_UNIT for tensor in tensors)
