"""The types that the bulk readers, runner and writers share.

A job is a list of `Item`s, each with some rows. A `Predictor` answers them, and the answers come back as `Span`s, in
the order of the input, to one or more `Sink`s.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, NamedTuple, Protocol

from msgspec.structs import replace

from agent.errors import InvalidInput
from agent.serving.inputs import find_signature
from model_contracts.interface import Description
from model_contracts.tensors import FREE, Layout, Signature, layout_of

if TYPE_CHECKING:
    from agent.bulk._readers import ArraySource, InputReader
    from agent.media.frames import Frames
    from model_contracts.tensors import Array

Arrays = dict[str, "Array"]
# What a call to a CPU carries. More would gain no speed, and several are held for each core.
CALL_BYTES = 2 << 20
# The most that is read at once, of something that cannot be cut.
MAX_CALL_BYTES = 1 << 30
PNG_MAGIC = b"\x89PNG"

# An "image" goes to the model as it is, or frame by frame. An "unknown" file becomes an image or a table, by what
# the model takes.
Kind = Literal["image", "array", "table", "sound", "unknown"]
# Takes a signature's name and its inputs.
Predict = Callable[[str, Mapping[str, "Array"]], Arrays]


class Identified(Arrays):
    """The outputs of one call, from a daemon. `id_of` takes a row of the call, or None for all of it."""

    id_of: Callable[[int | None], str]


class Predictor(Protocol):
    """One version of a model. Any thread may call it."""

    @property
    def description(self) -> Description: ...

    @property
    def concurrency(self) -> int:
        """How many calls to keep in flight."""

    @property
    def call_bytes(self) -> int:
        """What one call should carry, there and back."""

    def predict(self, signature: str, inputs: Mapping[str, Array]) -> Arrays: ...

    def stream(self) -> Predict:
        """Like `predict`, but with state that starts now and is kept from call to call. One job has one at a time."""


@dataclass(frozen=True)
class Options:
    signature: str | None = None
    top: int = 3
    # Rows in each call, whether or not they are independent.
    batch: int | None = None
    tile: bool = False
    tile_size: tuple[int, int] | None = None
    overlap: int = 0
    # Samples of a recording, or lines of a table, for an input that takes any number.
    window: int | None = None
    # In the place of those that the model names.
    columns: tuple[str, ...] = ()


class BulkTask(NamedTuple):
    """The signature that a job calls, and what the build found out about it."""

    model: str
    version: int
    signature: Signature
    labels: dict[str, list[str]]
    # A row's answer does not depend on the other rows of its call, so rows may be grouped freely.
    independent: bool
    # Of the first image input.
    layout: Layout | None
    # The outputs that have no batch axis.
    unbatched: tuple[str, ...]
    # It carries state, so each file goes through a stream of its own. `signature` leaves the state out.
    is_stateful: bool = False

    @classmethod
    def of(cls, model: str, description: Description, name: str | None) -> BulkTask:
        signature = find_signature(description.signatures, name)
        labels = (
            description.labels
            if signature is description.signatures[0]
            else description.other_labels.get(signature.name, {})
        )
        layout = next((layout_of(spec) for spec in signature.inputs if spec.image), None)
        # The rows of a graph for one picture are that picture's lines.
        independent = signature.name in description.independent and (layout is None or layout.rows == FREE)
        unbatched = description.unbatched.get(signature.name, ())
        if signature.state:
            return cls(model, description.version, replace(signature, state=()), labels, False, layout, unbatched, True)
        return cls(model, description.version, signature, labels, independent, layout, unbatched)

    @property
    def takes_one_picture(self) -> bool:
        """Whether the input is one picture, with no batch axis."""
        return self.layout is not None and self.layout.axes == "hwc"

    def with_batch_axis(self, outputs: Arrays, *, of_one_row: bool) -> Arrays:
        """Add a batch axis to the outputs that lack one, as those of a graph that takes one row at a time may."""
        if not (self.takes_one_picture or (of_one_row and not self.independent)):
            return outputs
        return {
            name: array[None] if name in self.unbatched or array.shape[:1] != (1,) else array
            for name, array in outputs.items()
        }

    def rows_in(self, span: Span) -> dict[str, bool]:
        """Whether each output has a row for each row of the span. A scalar is left out, since it goes with each."""
        ranks = {spec.name: len(spec.shape) for spec in self.signature.outputs if spec.shape}
        # A list that was given no batch axis has none, even when it is as long as the span.
        return {
            name: len(array) == span.rows and not (name in self.unbatched and array.ndim == ranks.get(name))
            for name, array in (span.outputs or {}).items()
            if array.ndim
        }


class Block(NamedTuple):
    """Consecutive rows of a table or a recording, with their inputs or with the reason why they have none."""

    rows: int
    inputs: Arrays | None = None
    error: str | None = None


class Feed(Protocol):
    """A table or a recording, as rows for one signature."""

    rows: int
    row_bytes: int
    # Its rows were cut from one series by us, so nobody meant them to share a call.
    is_windowed: bool
    # The inputs that have no batch axis. Blocks give them one all the same.
    unbatched: frozenset[str]
    # What was assumed in reading it, for the user to see.
    remark: str | None

    def blocks(self, most_rows: Callable[[], int]) -> Iterator[Block]:
        """Every row, in order. `most_rows` is asked before each block."""


def window_of(own: int, asked: int | None, default: int) -> int:
    """The samples or lines in each row of a feed. `own` is what the input takes, which may be FREE."""
    if own == FREE:
        return asked or max(default, 1)
    if asked not in (None, own):
        raise InvalidInput(f"The model takes a window of {own}. Leave out --window.")
    return own


@dataclass(slots=True, eq=False)
class Item:
    """One file, or what a Python caller gave in place of one."""

    name: str
    # Where to read it, which for a pipe is not where it came from.
    path: str | None = None
    # The folder that the user named, if it was found in one.
    base: str | None = None
    size: int = 0
    kind: Kind = "image"
    # A file that is already in memory.
    data: bytes | None = None
    # Of a video, an animation or a TIFF with several pages. Each is a row.
    frames: Frames | None = None
    # Arrays that are already in memory, by input name.
    sources: dict[str, ArraySource] | None = None
    # Set by `plan_item`, by input name.
    readers: dict[str, InputReader] | None = None
    # Set in their place for a table or a recording.
    feed: Feed | None = None
    # The model takes only one of its rows in a call.
    one_by_one: bool = False
    # None where a problem hides how many it has.
    rows: int | None = 1
    problem: str | None = None

    @property
    def is_array(self) -> bool:
        """Whether its rows go to the model as arrays, and not as files."""
        return self.kind in ("array", "table", "sound")

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        try:
            with io.BytesIO(self.data) if self.data is not None else Path(self.path or "").open("rb") as file:
                yield file
        except OSError as error:
            raise InvalidInput(f"{error.strerror or error}.") from None


class Span(NamedTuple):
    """Consecutive rows of one item, with their outputs or with the reason why they have none."""

    item: Item
    start: int
    rows: int
    outputs: Arrays | None = None
    error: str | None = None
    # Takes a row of the item. Only a daemon's answers have ids.
    id_of: Callable[[int], str] | None = None

    @property
    def ends_item(self) -> bool:
        return self.start + self.rows >= (self.item.rows or 0)


class Sink(Protocol):
    """Takes every span, in order. It is made as a context manager, and its output appears when that ends well."""

    def add(self, span: Span) -> None: ...


class NothingToWrite(Exception):
    """Raised through a sink so that it writes no output, and leaves an earlier one as it was."""
