"""A prediction: the caller's arguments as a request, and the reply as arrays."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from agent.client._buffers import BUFFERS, BufferPlaces, find_places
from agent.client._connections import Call, ConnectionPool
from agent.errors import InvalidInput
from agent.ipc.frames import Frame, Reply, Request, Tensors
from agent.ipc.lane import layout_of
from model_contracts.detections import PLAIN_NAMES, Detection
from model_contracts.errors import ContractError
from model_contracts.predictions import Issuer, ParsedId, ScoredOutput, parse_id
from model_contracts.tensors import Tensor, as_array

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# A model, and the lease on it if there is one.
LaneKey = tuple[str, str | None]
# A prediction's id and its scored output. On a lane, what the id is made from: its issuer and serial, and that
# output with its type and shape, and its bytes.
IdSource = tuple[str, ScoredOutput | None] | tuple[Issuer, int, ScoredOutput | None, Tensor | None, bytes]


@dataclass(frozen=True)
class Prediction:
    outputs: dict[str, Array]
    version: int
    model: str

    def __init__(self, outputs: dict[str, Array], version: int, model: str, id_source: IdSource = ("", None)) -> None:
        # Several times quicker than the one that a frozen dataclass would write.
        fields = self.__dict__
        fields["outputs"] = outputs
        fields["version"] = version
        fields["model"] = model
        fields["_id_source"] = id_source

    @cached_property
    def id(self) -> str:
        """For `feedback`. It is made when it is first read, so that it costs other callers nothing."""
        source: IdSource = self.__dict__["_id_source"]
        if len(source) == 2:
            return source[0]
        issuer, serial, scored, empty, data = source
        return issuer.id_of(serial, scored, empty and Tensor(empty.dtype, empty.shape, data))

    def id_of_row(self, row: int) -> str:
        """An id for one row alone, whose truth may then be given apart from the others'."""
        parsed = self._parsed_id
        if parsed is None or parsed.identity.summary is None:
            return self.id
        rows = parsed.identity.summary.rows
        if not 0 <= row < rows:
            raise InvalidInput(f"The prediction has no row {row}. It has {rows}.")
        if rows == 1:
            return self.id
        source: IdSource = self.__dict__["_id_source"]
        scored = source[1] if len(source) == 2 else source[2]
        assert scored is not None
        identity = parsed.identity
        issuer = Issuer(self.model, self.version, identity.device, identity.release, {})
        output = Tensor.from_array(self.outputs[scored.output][row : row + 1])
        return issuer.id_of(identity.serial, scored, output, int(row))

    @cached_property
    def _parsed_id(self) -> ParsedId | None:
        return parse_id(self.id)

    @property
    def detections(self) -> list[list[Detection]]:
        """Of a detector: for each picture what was found in it, the best first."""
        return PLAIN_NAMES.listed(self.outputs)


class PredictCall(Call):
    """Plain arrays are put into a message only if one is needed, since a lane can send them under its last header."""

    # Equal for two calls that differ only in the values of their `arrays`. None unless the inputs are arrays.
    layout: object = None
    # The lane on which it got no answer.
    lane: int | None = None
    # Of the inputs that lie in buffers.
    places: BufferPlaces | None = None

    def __init__(
        self,
        pool: ConnectionPool,
        key: LaneKey,
        inputs: Any,
        version: int | None,
        signature: str | None,
        timeout: float | None,
    ) -> None:
        Call.__init__(self, pool, None, timeout)
        self.key = key
        self._given = (inputs, version, signature)
        self.arrays = inputs if type(inputs) is dict else {"": inputs}
        layout = layout_of(self.arrays)
        if BUFFERS:
            self.places = find_places(inputs if isinstance(inputs, Mapping) else self.arrays)
        if layout is not None and type(key[0]) is str:
            self.layout = (version, signature, layout, self.places)
        else:
            # So that bad arguments are refused before anything is sent.
            self.message()

    def message(self) -> tuple[Request, Tensors]:
        if self._message is None:
            self._message = _to_request(self.key[0], *self._given)
        request, _ = self._message
        request.lease = self.key[1]
        request.lane = self.lane
        return self._message


def _to_request(model: str, inputs: Any, version: int | None, signature: str | None) -> tuple[Request, Tensors]:
    request = Request("predict", model, to_version(model, version), signature)
    if not isinstance(inputs, Mapping):
        return request, {"": _to_tensor("", inputs)}
    return request, {str(name): _to_tensor(name, value) for name, value in inputs.items()}


def to_version(model: str, version: int | None) -> int | None:
    if not isinstance(model, str) or not (version is None or str(version).isdecimal()):
        raise InvalidInput("Give the model's name as text, and its version, if any, as a number.")
    return None if version is None else int(version)


def to_arrays(tensors: Tensors) -> dict[str, Array]:
    return {name: tensor.to_array().copy() for name, tensor in tensors.items()}


def to_prediction(frame: Frame[Reply]) -> Prediction:
    reply, outputs = frame
    reply.raise_error()
    assert reply.version is not None
    return Prediction(to_arrays(outputs), reply.version, reply.model, (reply.id, reply.scored))


def _to_tensor(name: object, value: Any) -> Tensor:
    import numpy as np

    if isinstance(value, os.PathLike) or (isinstance(value, list) and value and isinstance(value[0], os.PathLike)):
        raise InvalidInput("Send a file's bytes, not its path: path.read_bytes().")
    if isinstance(value, bytes | bytearray | memoryview):
        value = [bytes(value)]
    try:
        if not isinstance(value, list | tuple):
            return Tensor.from_array(as_array(value))
        first = value
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if isinstance(first, bytes | bytearray | memoryview):
            # numpy's own bytes type would drop trailing zeros, and it would take a bytearray for a row of numbers.
            flat = isinstance(value[0], bytes | bytearray | memoryview)
            return Tensor.from_array(np.fromiter(value, object) if flat else np.array(value, object))
        array = as_array(value)
        if isinstance(first, int | float) and array.dtype == float:
            array = array.astype(np.float32)
        return Tensor.from_array(array)
    except (ContractError, ValueError) as error:
        which = f"Input {name!r}" if name else "The input"
        raise InvalidInput(f"{which} cannot be sent. {error}") from None
