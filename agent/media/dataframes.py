"""Turns a pandas DataFrame into a signature's arrays. It imports no pandas, and numpy only once it is called."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from agent.errors import InvalidInput, NotFound
from agent.media.columns import Placement, match_columns, match_unheaded
from model_contracts.errors import suggest
from model_contracts.tensors import FREE, STRING, Signature

if TYPE_CHECKING:
    from model_contracts.tensors import Array


def is_data_frame(value: object) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def described_arrays(frame: Any, description: Mapping[str, Any], signature: str | None) -> dict[str, Array]:
    """`description` is what a client's `describe` gives."""
    by_name = {each["name"]: each for each in description["signatures"]}
    name = signature or next(iter(by_name))
    if name not in by_name:
        raise NotFound(f"The model has no signature {name!r}. {suggest(name, by_name)}")
    return arrays_of(frame, msgspec.convert(by_name[name], Signature))


def arrays_of(frame: Any, signature: Signature) -> dict[str, Array]:
    """By input name, each in its input's dtype."""
    import numpy as np

    labels = list(frame.columns)
    if labels == list(range(len(labels))):
        # It was made from a bare array.
        match = match_unheaded(labels, signature.inputs)
    else:
        match = match_columns([str(label) for label in labels], signature.inputs)
    if match.remark:
        warnings.warn(match.remark, stacklevel=4)
    lines = len(frame) if match.lines == FREE else match.lines
    if not len(frame):
        raise InvalidInput("The DataFrame has no rows.")
    if len(frame) % lines:
        raise InvalidInput(f"The model takes {lines} rows for each answer, but the DataFrame has {len(frame)}.")
    arrays = {}
    for placement in match.placements:
        columns = [frame.iloc[:, at] for at in placement.positions]
        dtype = _dtype_for(placement, columns)
        values = np.stack([_converted(column, dtype) for column in columns], axis=1)
        array = placement.example.stack(values, len(frame) // lines)
        if not placement.example.has_batch_axis:
            if len(array) > 1:
                raise InvalidInput(f"Input {placement.spec.name!r} has no batch axis. Send one row at a time.")
            array = array[0, ...]
        arrays[placement.spec.name] = array
    return arrays


def _dtype_for(placement: Placement, columns: list[Any]) -> str:
    """As with arrays, whole numbers for an image input are pixels, which the worker normalises."""
    are_pixels = placement.spec.image and all(column.dtype.kind in "iu" for column in columns)
    return "uint8" if are_pixels else placement.spec.dtype or "float32"


def _converted(column: Any, dtype: str) -> Array:
    import numpy as np

    def refuse(wrong: Any, problem: str) -> None:
        if np.any(wrong):
            raise InvalidInput(f"Row {column.index[np.argmax(wrong)]}, column {column.name!r}: {problem}")

    refuse(column.isna().to_numpy(), "the value is missing. Fill it in, or drop the row.")
    values: Array = np.asarray(column)
    if dtype == STRING:
        refuse([not isinstance(each, str | bytes) for each in values], "the model takes text. Use astype(str).")
        return values.astype(object)
    if values.dtype.kind not in "fiub":
        is_number = [values.dtype == object and hasattr(type(each), "__float__") for each in values]
        refuse(np.logical_not(is_number), "the model takes a number. Use pandas.to_numeric.")
        values = np.array([each if isinstance(each, int) else float(each) for each in values])
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
    refuse(~np.isfinite(result) if result.dtype.kind == "f" else result != values, f"{dtype} cannot hold the value.")
    return result
