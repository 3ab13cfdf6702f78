"""Feedback: the caller's arguments as a request, and the reply as a receipt."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from agent.errors import InvalidInput, from_code
from agent.ipc.frames import Feedback, Request

_MAX_DEPTH = 8


def feedback_request(prediction_id: str, truth: Any) -> Request:
    if not isinstance(prediction_id, str):
        raise InvalidInput(f"Give the prediction's id, such as result.id, and not {type(prediction_id).__name__}.")
    return Request("feedback", feedback=[Feedback(_plain(prediction_id), _plain(truth))])


def to_receipt(result: list[dict[str, Any]]) -> dict[str, Any]:
    (receipt,) = result
    if receipt["status"] == "refused":
        raise from_code(receipt["code"], receipt["message"])
    return receipt


def _plain(value: Any, depth: int = 0) -> Any:
    """As JSON can hold it. numpy's arrays and scalars, and pandas's series, have `tolist`."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "__array__"):
        value = value.__array__().tolist()
    if isinstance(value, list | tuple | range) and depth < _MAX_DEPTH:
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping) and not depth:
        return {_plain(str(output)): _plain(truth, depth + 1) for output, truth in value.items()}
    if isinstance(value, Decimal):
        value = float(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    # JSON would turn NaN into null, which means that a row's truth is not known.
    if value is None or (isinstance(value, int | float) and abs(value) < 2**63):
        return value
    shown = repr(value) if isinstance(value, float) else type(value).__name__
    raise InvalidInput(f"A truth is a class number, a label, finite numbers, or a list of those, and not {shown}.")
