"""Cuts a job's items into calls to the model, and finds which rows are to blame when a call fails.

An answer must not depend on how the job was cut. So rows are grouped or split freely only if the build proved them
independent. Otherwise an array goes whole and an image goes alone, unless the user chose a size with --batch.

When a call with independent rows fails, it is halved until the bad rows stand alone, so a bad row costs only itself.
Rows that depend on each other fail together, except that an image file which cannot be decoded is taken out of its
batch.

A stateful model gets each item through a stream of its own, a row at a time. A row that fails there ends its item,
since the state of the later rows would lack it.

`BulkBatcher` sizes the calls from what earlier ones cost and keeps a few in flight. Memory is bounded by those calls,
however large the job is, and the answers come back in the order of the input.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from agent.bulk._readers import ArraySource, InputReader, arrays_in, converted, match_inputs, size_of
from agent.bulk._types import MAX_CALL_BYTES, Arrays, Block, BulkTask, Feed, Identified, Item, Predict, Predictor, Span
from agent.errors import FieldmodelError, InvalidInput, ModelFailure, TooLarge
from agent.host.threads import start_thread
from agent.media.frames import is_motion_jpeg
from agent.serving.inputs import check_inputs
from model_contracts.tensors import ITEM_SIZES, Signature, Tensor

if TYPE_CHECKING:
    from model_contracts.tensors import Array


# A call is sized to take about this long.
_CALL_SECONDS = 0.5
_MAX_ROWS = 16_384
# A call has at most this many times the rows of the one before.
_GROWTH = 8
_BATCH_HINT = "If its rows may go in groups, say how many with --batch."
_CHANGED = "It changed while it was being read."

_C = TypeVar("_C")
_R = TypeVar("_R")


def sources_of(item: Item, signature: Signature) -> dict[str, ArraySource]:
    return item.sources or match_inputs(arrays_in(item.path or ""), signature)


def plan_item(item: Item, task: BulkTask, batch: int | None, *, exact: bool = False) -> None:
    """Fill in an array item's readers and rows. Raises InvalidInput if no row of it could be answered.

    With `exact` no axis is added, since the first is known to be the rows.
    """
    sources = sources_of(item, task.signature)
    specs = task.signature.inputs
    readers = {spec.name: InputReader(sources[spec.name], spec, alone=len(specs) == 1, exact=exact) for spec in specs}
    counts = {name: reader.shape[0] for name, reader in readers.items() if not reader.shared}
    item.one_by_one = not batch and _is_one_by_one(readers, task)
    if item.one_by_one:
        batch = 1
    if (task.independent or batch) and len(set(counts.values())) > 1:
        raise InvalidInput(f"All inputs must have the same number of rows, but they have {counts}.")
    size = sum(reader.row_bytes * counts.get(name, 0) for name, reader in readers.items())
    if not task.independent and not batch and size > MAX_CALL_BYTES:
        raise TooLarge(f"It is over {MAX_CALL_BYTES >> 30} GiB, and this model takes it whole. {_BATCH_HINT}")
    shapes = {name: reader.shape for name, reader in readers.items()}
    if batch:
        shapes |= {name: (min(batch, count), *shapes[name][1:]) for name, count in counts.items()}
    if task.takes_one_picture and item.one_by_one:
        shapes = {name: shape[1:] for name, shape in shapes.items()}
    check_inputs(task.signature, {name: _placeholder(reader.dtype, shapes[name]) for name, reader in readers.items()})
    is_picture = task.takes_one_picture and not item.one_by_one
    item.readers = readers
    item.rows = 1 if is_picture else next(iter(counts.values()), 1)


def plan_feed(item: Item, feed: Feed, task: BulkTask, batch: int | None) -> None:
    """As `plan_item`, for a table or a recording."""
    if feed.unbatched and batch not in (None, 1):
        raise InvalidInput(f"Input {min(feed.unbatched)!r} has no batch axis. Leave out --batch.")
    takes_one_row = any((spec.shape or ())[:1] == (1,) for spec in task.signature.inputs)
    item.one_by_one = bool(feed.unbatched) or (
        not batch and not task.independent and (feed.is_windowed or takes_one_row)
    )
    goes_whole = not (task.independent or batch or item.one_by_one)
    if feed.row_bytes * (feed.rows if goes_whole else 1) > MAX_CALL_BYTES:
        hint = _BATCH_HINT if goes_whole else "Cut it into rows with --window."
        raise TooLarge(f"It makes over {MAX_CALL_BYTES >> 30} GiB, and this model takes it whole. {hint}")
    item.feed = feed
    item.rows = feed.rows


def _is_one_by_one(readers: Mapping[str, InputReader], task: BulkTask) -> bool:
    """Whether the model takes one row and the item has several. Each then goes alone."""
    if task.takes_one_picture:
        return [len(reader.shape) for reader in readers.values()] == [4]
    with_rows = [(spec, readers[spec.name]) for spec in task.signature.inputs if not readers[spec.name].shared]
    too_many = [(spec.shape or ())[:1] == (1,) and reader.shape[0] > 1 for spec, reader in with_rows]
    return not task.independent and bool(too_many) and all(too_many)


def _placeholder(dtype: str, shape: tuple[int, ...]) -> Tensor:
    """A tensor for checking shapes. It has the right length, and takes no memory."""
    return Tensor(dtype, shape, np.broadcast_to(np.uint8(0), math.prod(shape) * ITEM_SIZES.get(dtype, 4)).data)


class BulkBatcher:
    """Sizes calls from the time and bytes of earlier ones, since outputs may be far larger than inputs."""

    def __init__(self, predictor: Predictor, task: BulkTask, batch: int | None) -> None:
        self._predictor = predictor
        self._signature = task.signature.name
        # The rows in every call, where that is not ours to choose.
        self.fixed_rows = batch or (None if task.independent else 1)
        self._rows = 1
        # The bytes that travel for each byte of input.
        self._traffic_ratio = 1.0
        self._calls_are_large = False
        self._slots = threading.Semaphore(predictor.concurrency)

    def has_room(self, rows: int, size: int) -> bool:
        """Whether one call may have so many rows, of so many bytes in all."""
        if self.fixed_rows:
            return rows <= self.fixed_rows
        return rows <= self._rows and size * self._traffic_ratio <= self._predictor.call_bytes

    def rows_per_call(self, row_bytes: int) -> int:
        """The rows for the next call: a power of two, since an engine prepares anew for each shape."""
        if self.fixed_rows:
            return self.fixed_rows
        fitting = int(self._predictor.call_bytes / max(row_bytes * self._traffic_ratio, 1))
        rows = max(min(self._rows, fitting), 1)
        return 1 << (rows.bit_length() - 1)

    def predict(self, inputs: Mapping[str, Array], rows: int) -> Arrays:
        with self._slots:
            started = time.monotonic()
            outputs = self._predictor.predict(self._signature, inputs)
            seconds = time.monotonic() - started
        sent = sum(map(size_of, inputs.values()))
        received = sum(map(size_of, outputs.values()))
        self._traffic_ratio = 1 + received / max(sent, 1)
        self._calls_are_large = sent + received > 8 * self._predictor.call_bytes
        in_time = rows * _CALL_SECONDS / max(seconds, 1e-6)
        grown = max(rows * _GROWTH, self._rows)
        self._rows = max(int(min(in_time, grown, _MAX_ROWS)), 1)
        return outputs

    def in_order(self, work: Callable[[_C], _R], calls: Iterable[_C]) -> Iterator[_R]:
        """Reads ahead only so far that one slow call does not idle the other workers."""
        waiting: deque[Future[_R]] = deque()
        for call in calls:
            waiting.append(start_thread(work, call))
            del call
            while waiting and (waiting[0].done() or len(waiting) >= self._max_in_flight):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    @property
    def _max_in_flight(self) -> int:
        return self._predictor.concurrency * (1 if self._calls_are_large else 2)


class _RowCall(NamedTuple):
    # One span of an array, or one for each of several images.
    spans: list[Span]
    inputs: Arrays | None = None


def predict_rows(
    items: Iterable[Item], task: BulkTask, batcher: BulkBatcher, batch: int | None, *, adds_axes: bool = True
) -> Iterator[Span]:
    """Answer the items in order. With `adds_axes`, the outputs of a row that went alone always get a batch axis."""
    rows = _RowRunner(task, batcher, batch, adds_axes, batcher.predict)
    return chain.from_iterable(batcher.in_order(rows.answer, rows.calls(items)))


def predict_streams(items: Iterable[Item], task: BulkTask, predictor: Predictor) -> Iterator[Span]:
    """Answer each item through a stream of its own."""
    batcher = BulkBatcher(predictor, task, 1)
    for item in items:
        rows = _RowRunner(task, batcher, 1, True, partial(_call_stream, predictor.stream(), task.signature.name))
        for span in chain.from_iterable(map(rows.answer, rows.calls([item]))):
            if span.error and not span.ends_item:
                error = f"{span.error} The model carries state, so the rows after it got no answer either."
                yield span._replace(rows=(item.rows or 0) - span.start, error=error)
                break
            yield span


def _call_stream(predict: Predict, signature: str, inputs: Arrays, _rows: int) -> Arrays:
    return predict(signature, inputs)


def pictures_of(item: Item) -> Iterator[bytes]:
    """An image file for each of its rows. Raises InvalidInput at a row past which it cannot be read."""
    if item.problem:
        raise InvalidInput(item.problem)
    if item.frames:
        count = 0
        for count, frame in enumerate(islice(item.frames.read(), item.frames.length), 1):  # noqa: B007
            yield frame
        if count < item.frames.length:
            raise InvalidInput(_CHANGED)
        return
    if item.size > MAX_CALL_BYTES:
        raise TooLarge(f"It is over {MAX_CALL_BYTES >> 30} GiB. Scale it down, or add --tile.")
    with item.opened() as file:
        data = file.read()
    if is_motion_jpeg(data):
        raise InvalidInput("It holds several JPEG frames. To get a row for each, end its name in .mjpeg.")
    yield data


def _picture_rows(item: Item) -> Iterator[tuple[Span, bytes | None]]:
    row = 0
    try:
        for file in pictures_of(item):
            yield Span(item, row, 1), file
            row += 1
    except InvalidInput as error:
        yield Span(item, row, (item.rows or 1) - row, error=str(error)), None


class _RowRunner:
    def __init__(
        self,
        task: BulkTask,
        batcher: BulkBatcher,
        batch: int | None,
        adds_axes: bool,
        call: Callable[[Arrays, int], Arrays],
    ) -> None:
        """`call` takes the inputs and the number of their rows."""
        self._task = task
        self._batcher = batcher
        self._batch = batch
        self._adds_axes = adds_axes
        self._call = call
        self._may_cut = task.independent or batch is not None

    def calls(self, items: Iterable[Item]) -> Iterator[_RowCall]:
        for is_array, run in groupby(items, lambda item: item.is_array):
            if is_array:
                yield from chain.from_iterable(map(self._array_calls, run))
            else:
                yield from self._image_calls(run)

    def _image_calls(self, items: Iterable[Item]) -> Iterator[_RowCall]:
        spans: list[Span] = []
        files: list[bytes] = []
        size = 0
        for span, file in chain.from_iterable(map(_picture_rows, items)):
            if spans and not self._batcher.has_room(len(spans) + 1, size + len(file or b"")):
                yield self._image_call(spans, files)
                spans = []
                files = []
                size = 0
            spans.append(span)
            if file is not None:
                files.append(file)
                size += len(file)
        yield self._image_call(spans, files)

    def _image_call(self, spans: list[Span], files: list[bytes]) -> _RowCall:
        return _RowCall(spans, {self._task.signature.inputs[0].name: np.array(files, object)} if files else None)

    def _array_calls(self, item: Item) -> Iterator[_RowCall]:
        start = 0
        total = item.rows or 0
        try:
            if item.problem:
                raise InvalidInput(item.problem)
            for block in self._feed_blocks(item, item.feed) if item.feed else self._array_blocks(item):
                yield _RowCall([Span(item, start, block.rows, error=block.error)], block.inputs)
                start += block.rows
            if start < total:
                raise InvalidInput(_CHANGED)
            if not total:
                yield _RowCall([Span(item, 0, 0, {})])
        except InvalidInput as error:
            yield _RowCall([Span(item, start, total - start, error=str(error))])

    def _array_blocks(self, item: Item) -> Iterator[Block]:
        left = item.rows or 0
        readers = item.readers or {}
        may_cut = self._may_cut or item.one_by_one
        row_bytes = sum(reader.row_bytes for reader in readers.values())
        with ExitStack() as stack:
            takers = {name: (stack.enter_context(reader.opened()), reader) for name, reader in readers.items()}
            while left:
                count = min(self._batcher.rows_per_call(row_bytes), left) if may_cut else left
                inputs = {
                    name: take(count if may_cut or reader.shared else reader.shape[0])
                    for name, (take, reader) in takers.items()
                }
                yield Block(count, inputs)
                left -= count

    def _feed_blocks(self, item: Item, feed: Feed) -> Iterator[Block]:
        if item.one_by_one:
            yield from feed.blocks(lambda: 1)
        elif self._may_cut:
            yield from feed.blocks(partial(self._batcher.rows_per_call, feed.row_bytes))
        else:
            # Its rows may depend on each other, so one bad cell leaves all of them without an answer.
            for block in feed.blocks(lambda: feed.rows):
                if block.error:
                    raise InvalidInput(f"{block.error} {_BATCH_HINT}" if feed.rows > 1 else block.error)
                if block.rows == feed.rows:
                    yield block

    def answer(self, call: _RowCall) -> list[Span]:
        spans, inputs = call
        if inputs is None:
            return spans
        if spans[0].item.is_array:
            return self._answer_array(spans[0], inputs)
        answered = iter(self._answer_images([span for span in spans if not span.error], inputs))
        return [span if span.error else next(answered) for span in spans]

    def _answer_array(self, span: Span, inputs: Arrays) -> list[Span]:
        try:
            return [self._predict_array(span, inputs)]
        except (InvalidInput, ModelFailure) as error:
            if span.rows == 1 or not self._task.independent:
                batch_would_help = isinstance(error, TooLarge) and span.rows > 1 and not self._may_cut
                return [span._replace(error=f"{error} {_BATCH_HINT}" if batch_would_help else str(error))]
        half = span.rows // 2
        shared = {name for name, reader in (span.item.readers or {}).items() if reader.shared}
        spans = []
        for first, last in ((0, half), (half, span.rows)):
            part = {name: array if name in shared else array[first:last] for name, array in inputs.items()}
            spans += self._answer_array(Span(span.item, span.start + first, last - first), part)
        return spans

    def _predict_array(self, span: Span, inputs: Arrays) -> Span:
        item = span.item
        if item.feed and item.feed.unbatched:
            ready = {name: array[0, ...] if name in item.feed.unbatched else array for name, array in inputs.items()}
            # What the build takes for independent rows are then the samples of one window.
            answer = self._call(ready, 1)
            outputs = self._task._replace(independent=False).with_batch_axis(answer, of_one_row=True)
            return _answered(span, outputs, answer, None)
        ready = inputs
        if item.readers:
            ready = {name: converted(array, item.readers[name].dtype, name) for name, array in inputs.items()}
        if item.one_by_one and self._task.takes_one_picture:
            ready = {name: array[0] for name, array in ready.items()}
        answer = self._call(ready, span.rows)
        outputs = self._with_axes(answer, alone=item.one_by_one or self._batch == 1)
        return _answered(span, outputs, answer, 0 if span.rows > 1 else None)

    def _answer_images(self, spans: list[Span], inputs: Arrays) -> list[Span]:
        ((name, files),) = inputs.items()
        takes_one = self._task.signature.inputs[0].shape == () and len(files) == 1
        try:
            given = {name: files.reshape(()) if takes_one else files}
            answer = self._call(given, len(files))
        except (InvalidInput, ModelFailure) as error:
            if len(spans) > 1:
                return self._isolate_bad_images(spans, inputs, error)
            # "Image 0" would mislead, since the user never saw this call.
            return [spans[0]._replace(error=str(error).replace(f"Image 0 of input {name!r}", "It", 1))]
        outputs = self._with_axes(answer, alone=len(files) == 1)
        if len(spans) == 1:
            return [_answered(spans[0], outputs, answer, None)]
        if any(array.shape[:1] != (len(spans),) for array in outputs.values()):
            raise FieldmodelError("The model's outputs do not have a row for each image. Leave out --batch.")
        return [
            _answered(span, {output: array[row : row + 1] for output, array in outputs.items()}, answer, row)
            for row, span in enumerate(spans)
        ]

    def _isolate_bad_images(self, spans: list[Span], inputs: Arrays, error: Exception) -> list[Span]:
        """A batch of images failed. Find the bad ones by sending each alone."""
        ((name, files),) = inputs.items()
        alone = [self._answer_images([span], {name: files[i : i + 1]})[0] for i, span in enumerate(spans)]
        good = [index for index, span in enumerate(alone) if not span.error]
        if self._task.independent:
            if len(good) == len(spans):
                # Their results differ in size, and so will those of the images to come.
                self._batcher.fixed_rows = 1
            return alone
        if len(good) in (0, len(spans)):
            return [span._replace(error=str(error)) for span in spans]
        # The answers depend on the batch, so the good images go together once more.
        together = iter(self._answer_images([spans[index] for index in good], {name: files[good]}))
        return [span if span.error else next(together) for span in alone]

    def _with_axes(self, answer: Arrays, *, alone: bool) -> Arrays:
        return self._task.with_batch_axis(answer, of_one_row=alone and self._adds_axes)


def _answered(span: Span, outputs: Arrays, answer: Arrays, first_row: int | None) -> Span:
    """`first_row` is the span's in the call that gave `answer`, or None if the call was of one row."""
    if not isinstance(answer, Identified):
        return span._replace(outputs=outputs)
    id_of = answer.id_of
    start = span.start
    return span._replace(
        outputs=outputs, id_of=lambda row: id_of(None if first_row is None else first_row + row - start)
    )
