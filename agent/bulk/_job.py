"""A bulk job: checks its items, has them answered, and hands the answers to the writers.

Every row of the input comes out exactly once and in order, with its outputs or with an error. A bad file or row costs
only itself. In a .npy, .npz or .png a row is known only by its position, so a job whose items cannot all be counted
is refused for those outputs before any work is done.

A job does not resume. Its output appears whole at the end or not at all (see `_outputs`), so a job that was cut off
is simply run again, and one in which nothing was answered leaves the earlier output in place.
"""

from __future__ import annotations

import errno
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from agent.bulk._outputs import OutputPath, replacing
from agent.bulk._runner import BulkBatcher, plan_feed, plan_item, predict_rows, predict_streams
from agent.bulk._types import BulkTask, Feed, Item, NothingToWrite, Options, Predictor, Sink, Span
from agent.errors import FieldmodelError, InvalidInput, UsageError
from agent.serving.inputs import check_inputs
from model_contracts.detections import PLAIN_NAMES, Detection
from model_contracts.tensors import STRING, Tensor

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# Outputs in which a row is known only by its position.
_POSITIONAL = (".npy", ".npz", ".png")
# An array whose first so many rows all fail is wrong as a whole, and ends the job.
_HOPELESS_ROWS = 1000


@dataclass(frozen=True)
class Failure:
    """Rows that got no answer."""

    file: str
    # Their places among all of the job's rows. Empty if the file does not show how many it has.
    rows: range
    error: str


class BulkJob:
    def __init__(self, model: str, predictor: Predictor, items: Sequence[Item], options: Options) -> None:
        self.task = BulkTask.of(model, predictor.description, options.signature)
        self.items = items
        self._options = options
        if options.batch and self.task.takes_one_picture:
            raise UsageError("The model takes one picture at a time. Leave out --batch.")
        if self.task.is_stateful and (options.batch or options.tile):
            raise UsageError("The model carries state, so it takes a row at a time. Leave out --batch and --tile.")
        inputs = self.task.signature.inputs
        if options.columns and len(inputs) > 1:
            raise UsageError("--columns is for a model with one input. Name each column after its input.")
        self._table_specs = [replace(inputs[0], columns=options.columns)] if options.columns else list(inputs)
        self._predictor = predictor
        self._batcher = BulkBatcher(predictor, self.task, options.batch)
        self._tiler = None
        if options.tile:
            from agent.bulk._tiling import Tiler

            self._tiler = Tiler(self.task, options)
        self._plan_items()
        self.rows = sum(item.rows or 0 for item in items)
        # What was assumed in reading the files, for the user to see.
        self.remarks = list(dict.fromkeys(item.feed.remark for item in items if item.feed and item.feed.remark))
        self.failures: list[Failure] = []
        self.wrote = False
        # Told how many rows are done, which with tiles need not be a whole number.
        self.on_progress: Callable[[float], None] = lambda _: None
        self.on_failure: Callable[[Failure, Span], None] = lambda *_: None
        self._done = 0

    def _plan_items(self) -> None:
        """Count the rows of each item, and mark the items of which no row could be answered."""
        image_problem = self._image_problem()
        # Such a model decodes files for itself.
        takes_any_file = not image_problem and self.task.signature.inputs[0].dtype == STRING
        for item in self.items:
            if item.problem:
                continue
            if item.kind == "unknown":
                item.kind = "table" if image_problem and not self._tiler else "image"
            if item.kind == "sound" and takes_any_file:
                item.kind = "image"
            if not item.is_array:
                item.problem = image_problem
                continue
            try:
                self._plan_array(item)
            except InvalidInput as error:
                item.problem = str(error)
                item.rows = None

    def _plan_array(self, item: Item) -> None:
        batch = 1 if self.task.is_stateful else self._options.batch
        if item.kind != "array":
            plan_feed(item, self._feed_of(item), self.task, batch)
        elif self._tiler:
            self._tiler.plan_item(item)
        else:
            plan_item(item, self.task, batch)

    def _feed_of(self, item: Item) -> Feed:
        window = self._options.window
        if self._tiler:
            raise InvalidInput("--tile takes pictures and arrays, and not tables or sound.")
        if item.kind == "sound":
            from agent.bulk._recordings import Recording

            return Recording(item, self.task.signature.inputs, window)
        from agent.bulk._tables import Table

        table = Table(item, self._table_specs, window, is_stream=self.task.is_stateful)
        # Columns that this file gave by their order must come in that order from the next, however it has them.
        self._table_specs = table.named_specs()
        return table

    def _image_problem(self) -> str | None:
        """Why the signature takes no image files, found by checking a blank stand-in for one."""
        signature = self.task.signature
        shape = () if signature.inputs[0].shape == () else (self._options.batch or 1,)
        try:
            check_inputs(signature, {"": Tensor(STRING, shape, bytes(1 << 18))})
        except InvalidInput as error:
            return str(error)
        return None

    def spans(self, folder: Path | None) -> Iterator[Span]:
        """Large stitched outputs wait in `folder`, or without one in memory."""
        if self._tiler:
            return self._tiler.predict(
                self.items, self._batcher, folder, lambda part: self.on_progress(self._done + part)
            )
        if self.task.is_stateful:
            return predict_streams(self.items, self.task, self._predictor)
        return predict_rows(self.items, self.task, self._batcher, self._options.batch)

    def run(self, target: OutputPath | None, others: Iterable[Sink], spans: Iterable[Span] | None = None) -> None:
        """Write to `target` and to the `others`. Give `spans` if the job has been answered already."""
        with suppress(NothingToWrite), _explaining_full_disk(target), ExitStack() as stack:
            sinks = list(others)
            if target:
                sinks.append(stack.enter_context(self._open(target)))
            if spans is None:
                spans = self.spans(target.folder if target else Path(tempfile.gettempdir()))
            answered = self._deliver(spans, sinks)
            if target and self.failures and not answered:
                raise NothingToWrite
            self.wrote = target is not None
        if self.wrote and target and target.kind in (".npy", ".npz"):
            with _explaining_full_disk(target):
                self._write_index(target.path.with_name(f"{target.path.name}.files.json"))

    def item_rows(self) -> list[range]:
        """The places of each item's rows among all of the job's."""
        ends = accumulate((item.rows or 0 for item in self.items), initial=0)
        return list(starmap(range, pairwise(ends)))

    def _write_index(self, path: Path) -> None:
        """Says which file each row of an array came from. It is apart, so that the array holds nothing but outputs."""
        if sum(item.path is not None for item in self.items) < 2:
            # An earlier job's would now be wrong.
            path.unlink(missing_ok=True)
            return
        index = [
            {"file": item.name, "first_row": rows.start, "rows": len(rows)}
            for item, rows in zip(self.items, self.item_rows(), strict=True)
        ]
        with replacing(path) as file:
            file.write(json.dumps(index, indent=1).encode())

    def _deliver(self, spans: Iterable[Span], sinks: Sequence[Sink]) -> bool:
        """Returns whether any row was answered."""
        last_answered: Item | None = None
        # Consecutive rows of an item that fail for one reason are reported as one failure.
        pending: Span | None = None
        for span in spans:
            if pending and (pending.item, pending.error) == (span.item, span.error):
                pending = pending._replace(rows=pending.rows + span.rows)
            else:
                self._record_failure(pending)
                pending = span if span.error else None
            if span.outputs is not None:
                last_answered = span.item
            elif last_answered is not span.item and span.start >= _HOPELESS_ROWS:
                raise InvalidInput(f"{span.item.name}: none of its first {span.start} rows got an answer. {span.error}")
            for sink in sinks:
                sink.add(span)
            self._done += span.rows
            if span.ends_item:
                self._record_failure(pending)
                pending = None
            self.on_progress(self._done)
            # Or its outputs would still be held while the next span is made.
            del span
        return last_answered is not None

    def _record_failure(self, span: Span | None) -> None:
        if span and span.error:
            self.failures.append(Failure(span.item.name, range(self._done - span.rows, self._done), span.error))
            self.on_failure(self.failures[-1], span)

    def _open(self, target: OutputPath) -> AbstractContextManager[Sink]:
        from agent.bulk import _array_writers, _mask_writers, _text_writers

        path = target.path
        task = self.task
        if path.is_file() and any(item.path and os.path.realpath(item.path) == str(path) for item in self.items):
            raise UsageError(f"{path} is one of the inputs. Choose another --output.")
        if target.kind in _POSITIONAL:
            self.require_counts(f"{path.name} was not written, since its rows would not match the files.")
        match target.kind:
            case ".npy":
                return _array_writers.to_npy(path, task)
            case ".npz":
                return _array_writers.to_npz(path, task)
            case ".csv":
                return _text_writers.to_csv(path, task, self._options.top)
            case ".png":
                return _mask_writers.to_png(path, task, self.rows)
            case "":
                return _mask_writers.to_folder(path, task, self.items)
            case ".json":
                return _text_writers.to_json_file(path, task, self._options.top)
        return _text_writers.to_json_lines_file(path, task, self._options.top)

    def require_counts(self, otherwise: str) -> None:
        """Refuse the job if the rows of some item cannot be counted. `otherwise` ends the message."""
        if uncounted := [f"{item.name}: {item.problem}" for item in self.items if item.rows is None]:
            raise InvalidInput("\n".join([*uncounted[:20], otherwise]).strip())


@contextmanager
def _explaining_full_disk(target: OutputPath | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if target is None or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise FieldmodelError(
            f"{target.path} was not written: {error.strerror}. Make room, or choose another --output."
        ) from None


class Outcome:
    """What `LocalModel.predict` returns."""

    def __init__(self, job: BulkJob, outputs: dict[str, Array], top: int) -> None:
        # By name, with a row for each row of input. Empty if they went to a file.
        self.outputs: dict[str, Array] = outputs
        self.version: int = job.task.version
        # Every input in order, read or not, and the rows that each has among all of the job's.
        self.files: list[str] = [item.name for item in job.items]
        self.rows: list[range] = job.item_rows()
        self.failures: list[Failure] = job.failures
        self._task = job.task
        self._top = top

    @cached_property
    def top(self) -> dict[str, list[list[dict[str, Any]]]]:
        """For each output that has labels, each row's best. A row that failed has none."""
        from agent.bulk._text_writers import best_labels

        best = best_labels(self.outputs, self._task, self._top)
        for rows in best.values():
            has_row_per_input = len(rows) == self.rows[-1].stop
            if has_row_per_input:
                for failure in self.failures:
                    rows[failure.rows.start : failure.rows.stop] = ([] for _ in failure.rows)
        return best

    @cached_property
    def detections(self) -> list[list[Detection]]:
        """For a detector, what was found in each row. A row that failed has nothing."""
        return PLAIN_NAMES.listed(self.outputs)

    def __repr__(self) -> str:
        shapes = {name: array.shape for name, array in self.outputs.items()}
        return f"<Outcome of version {self.version}: {shapes}, {len(self.failures)} failures>"
