"""A prediction's id, which carries all that is needed to score it once its truth is known.

A device may answer thousands of requests a second, and hear the truth of a few of them days later. So it stores nothing
when it answers. The id holds the model, the version, a serial number that no other request has, and a summary of the
answer: each row's top class, or its numbers. A check sum catches an id that was cut short or mistyped. It is no
signature: whoever may call the daemon may tell it any truth.

The supervisor makes most ids. On a lane the client makes them, and only when one is asked for. Neither needs numpy.
"""

import base64
import math
import re
import struct
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from model_contracts.tensors import ITEM_SIZES, STRING, Tensor, unpack_strings

# An id must fit a header of HTTP, so it holds an even sample of a larger answer's rows.
MAX_ROWS = 256
MAX_VALUES = 256
# Finding the top classes must not hold up the supervisor.
_MAX_SCORES = 1 << 16
_FEW_NUMBERS = 4
_LARGEST_VALUE = 3e38
_CODES = {
    "bool": "?", "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I",
    "int64": "q", "uint64": "Q", "float16": "e", "float32": "f", "float64": "d",
}  # fmt: skip
_ID = re.compile(r"(?P<model>[\w.-]{1,100})-(?P<version>\d{1,18})-(?P<body>[a-zA-Z2-7]{16,6000})", re.ASCII)
NO_CLASS = -1

# "logits" differ from "scores" only where a row has one, and a "ranking" has the best class first. "numbers" are not
# known to be about classes, so the truth decides how they are scored.
Reading = Literal["scores", "logits", "classes", "ranking", "numbers"]


class ScoredOutput(msgspec.Struct, frozen=True):
    """The output of a signature that truth is held against."""

    output: str
    reading: Reading
    batched: bool = True
    # How many labels it has, and their `check_of`.
    labels: int = 0
    labels_check: int = 0


class Summary(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """Of one output. `classes` and `values` are each of the rows that `spread` gives for their number."""

    rows: int
    # The numbers in a row.
    width: int
    classes: tuple[int, ...] = ()
    # float32, little-endian.
    values: bytes = b""
    # The classes are texts, and each stands here as its `check_of`.
    is_text: bool = False
    # The truth's class must be below this, unless it is 0.
    class_count: int = 0

    def classes_by_row(self) -> dict[int, int]:
        return dict(zip(spread(self.rows, len(self.classes)), self.classes, strict=False))

    def values_by_row(self) -> dict[int, tuple[float, ...]]:
        if not self.values:
            return {}
        rows = list(struct.iter_unpack(f"<{self.width}f", self.values))
        return dict(zip(spread(self.rows, len(rows)), rows, strict=False))


class Identity(msgspec.Struct, frozen=True, array_like=True):
    """What an id holds besides its model and version."""

    serial: int
    # Short hashes of the device's id and of the release's.
    device: int
    release: int
    # Of an id that stands for one row of its request.
    row: int | None
    labels: int
    labels_check: int
    # None if the answer cannot be scored.
    summary: Summary | None


class Issuer(msgspec.Struct, frozen=True):
    """Makes the ids of one version on one device."""

    model: str
    version: int
    device: int
    release: int
    # By signature. The default one is also under "".
    scored: dict[str, ScoredOutput]

    def id_of(self, serial: int, scored: ScoredOutput | None, output: Tensor | None, row: int | None = None) -> str:
        """`output` is the one that `scored` names. With `row`, it holds only that row of its request."""
        summary = summarise(scored, output) if scored and output else None
        labels = (scored.labels, scored.labels_check) if scored else (0, 0)
        body = msgspec.msgpack.encode(Identity(serial % 2**64, self.device, self.release, row, *labels, summary))
        prefix = f"{self.model}-{self.version}-"
        return prefix + base64.b32encode(body + _check_sum(prefix, body)).decode().rstrip("=").lower()


class ParsedId(NamedTuple):
    model: str
    version: int
    identity: Identity


def parse_id(text: str) -> ParsedId | None:
    """None unless it is an id, whole and unchanged."""
    found = _ID.fullmatch(text.strip())
    if not found:
        return None
    letters = found["body"].upper()
    try:
        data = base64.b32decode(letters + "=" * (-len(letters) % 8))
        body = data[:-4]
        # The last letter has spare bits, so a change to it may leave the bytes as they were.
        is_canonical = base64.b32encode(data).decode().rstrip("=") == letters
        if not is_canonical or data[-4:] != _check_sum(f"{found['model']}-{found['version']}-", body):
            return None
        identity = msgspec.msgpack.decode(body, type=Identity)
    except (ValueError, msgspec.DecodeError):
        return None
    summary = identity.summary
    if summary and (min(summary.rows, summary.width) < 1 or len(summary.values) % (4 * summary.width)):
        return None
    return ParsedId(found["model"], int(found["version"]), identity)


def _check_sum(prefix: str, body: bytes) -> bytes:
    return zlib.crc32(prefix.encode() + body).to_bytes(4)


def check_of(*texts: str | bytes) -> int:
    return zlib.crc32(b"\n".join(text.encode(errors="replace") if isinstance(text, str) else text for text in texts))


def spread(count: int, most: int) -> list[int]:
    """The rows to look at: all of a few, or an even sample of many."""
    if count <= most:
        return list(range(count))
    return [at * count // most for at in range(most)]


@lru_cache(maxsize=64)
def _outline(scored: ScoredOutput, dtype: str, shape: tuple[int, ...]) -> tuple[Summary, bool] | None:
    """A summary with no values yet, and whether a row's numbers lie along one axis. None if it cannot be scored."""
    sizes = shape[1:] if scored.batched else shape
    width = math.prod(sizes)
    is_line = width == max(sizes, default=1)
    if scored.reading == "ranking":
        fits = True
    elif scored.reading == "classes" or dtype == STRING:
        fits = width == 1
    else:
        fits = (is_line and width <= _MAX_SCORES) or (scored.reading == "numbers" and width <= MAX_VALUES)
    if not fits or not math.prod(shape):
        return None
    count = shape[0] if scored.batched and shape else 1
    return Summary(count, width, class_count=scored.labels), is_line


def is_scorable(scored: ScoredOutput, output: Tensor) -> bool:
    """Whether one class or a few numbers can be the truth of a row, as they cannot of a mask."""
    return _outline(scored, output.dtype, output.shape) is not None


def summarise(scored: ScoredOutput, output: Tensor) -> Summary | None:
    outline = _outline(scored, output.dtype, output.shape)
    if outline is None:
        return None
    summary, is_line = outline
    width = summary.width
    if scored.reading in ("classes", "ranking") or output.dtype == STRING:
        return _first_classes(summary, output)
    if scored.reading != "numbers" or _are_shares(_numbers(output, 0, width) if is_line else ()):
        return _top_classes(summary, output, 0 if scored.reading == "logits" else 0.5)
    if not output.dtype.startswith("float") and width == 1:
        summary = _first_classes(summary, output)
    elif is_line:
        summary = _top_classes(summary, output, 0.5)
    rows = spread(summary.rows, MAX_VALUES // width)
    values = [value for at in rows for value in _numbers(output, at, width)]
    bounded = [value if abs(value) < _LARGEST_VALUE else math.nan for value in values]
    return replace(summary, values=struct.pack(f"<{len(bounded)}f", *bounded))


def _numbers(output: Tensor, row: int, width: int) -> tuple[float, ...]:
    return struct.unpack_from(f"<{width}{_CODES[output.dtype]}", output.data, row * width * ITEM_SIZES[output.dtype])


def _are_shares(values: Sequence[float]) -> bool:
    """As a softmax gives them. A few numbers of a regression may add up to one as well."""
    return len(values) > _FEW_NUMBERS and min(values) >= 0 and abs(sum(values) - 1) < 1e-5


def _first_classes(summary: Summary, output: Tensor) -> Summary:
    rows = spread(summary.rows, MAX_ROWS)
    if output.dtype != STRING:
        firsts = (_numbers(output, at * summary.width, 1)[0] for at in rows)
        return replace(summary, classes=tuple(int(each) if 0 <= each < 2**31 else NO_CLASS for each in firsts))
    texts = list(islice(unpack_strings(output.data), _MAX_SCORES))
    if len(texts) <= rows[-1] * summary.width:
        rows = rows[:1]
    return replace(summary, classes=tuple(check_of(texts[at * summary.width]) for at in rows), is_text=True)


def _top_classes(summary: Summary, output: Tensor, threshold: float) -> Summary:
    """A single score is read as yes or no."""
    width = summary.width
    classes = []
    for at in spread(summary.rows, min(MAX_ROWS, _MAX_SCORES // width)):
        scores = _numbers(output, at, width)
        best = max(scores)
        if math.isnan(best):
            classes.append(NO_CLASS)
        else:
            classes.append(scores.index(best) if width > 1 else int(best > threshold))
    return replace(summary, classes=tuple(classes), class_count=max(width, 2))
