"""A model that runs without a daemon."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from agent.bulk._inputs import FileFinder
from agent.bulk._job import BulkJob, Outcome
from agent.bulk._outputs import OutputPath
from agent.bulk._types import BulkTask, Options
from agent.errors import InvalidInput, UsageError
from model_contracts.channel import DEFAULT_CHANNEL

if TYPE_CHECKING:
    from agent.bulk._pool import LocalPredictor
    from agent.install.building import OnStage
    from agent.install.cache import Origin
    from model_contracts.tensors import Array

PathLike = str | os.PathLike[str]


def open_pool(origin: Origin, workers: int | None, stack: ExitStack, on_stage: OnStage) -> tuple[str, LocalPredictor]:
    """The model's name, and workers that last as long as `stack`."""
    from agent.bulk._loop import LoopThread
    from agent.bulk._pool import LocalPredictor
    from agent.install.cache import ENGINE_OPTIONS, obtain
    from agent.install.runtimes import exports_for

    loop = stack.enter_context(closing(LoopThread()))
    built = obtain(origin, exports_for(ENGINE_OPTIONS), loop.run, stack, on_stage)
    on_stage("proving")
    return built.name, LocalPredictor(built, loop, stack, workers)


def origin_of(
    model: PathLike, store: PathLike | None, root: PathLike | None, channel: str, version: int | None
) -> Origin:
    from agent.install.cache import Origin
    from agent.settings.run import gather_access

    if store is None:
        if root is not None or channel != DEFAULT_CHANNEL or version is not None:
            raise UsageError("root, channel and version go with store.")
        return Origin(os.fspath(model))
    root_file = Path(root).expanduser() if root else None
    return Origin(os.fspath(model), os.fspath(store), root_file, channel, version, gather_access({}))


class LocalModel:
    """Builds and proves a model folder, or with `store` and `root` the model of that name. Thread-safe."""

    def __init__(
        self,
        model: PathLike,
        *,
        store: PathLike | None = None,
        root: PathLike | None = None,
        channel: str = DEFAULT_CHANNEL,
        version: int | None = None,
        workers: int | None = None,
    ) -> None:
        require_counts(workers=workers)
        origin = origin_of(model, store, root, channel, version)
        with ExitStack() as stack:
            self.name, self._pool = open_pool(origin, workers, stack, lambda _: None)
            self._close = weakref.finalize(self, _close_in, os.getpid(), stack.pop_all())
        self.version: int = self._pool.description.version
        self._pid = os.getpid()

    def describe(self) -> dict[str, Any]:
        """The same dict as a client's `describe`."""
        return dict(msgspec.json.decode(msgspec.json.encode(self._pool.description)))

    def predict(
        self,
        inputs: Any,
        *,
        output: PathLike | None = None,
        signature: str | None = None,
        top: int = 3,
        batch: int | None = None,
        tile: bool | int | tuple[int, int] = False,
        overlap: int = 0,
        window: int | None = None,
    ) -> Outcome:
        """`inputs` is an array, a dict of arrays, a DataFrame, or one or a list of: files' bytes, paths, patterns."""
        from agent.bulk._array_writers import to_memory
        from agent.bulk._inputs import items_of

        if os.getpid() != self._pid:
            raise UsageError("A LocalModel cannot be used after a fork. It uses every core as it is.")
        size = _tile_size(tile)
        require_counts(batch=batch, top=top, window=window)
        require_counts(0, overlap=overlap)
        if overlap and not tile:
            raise UsageError("overlap needs tile=True.")
        options = Options(signature, top, batch, bool(tile), size, overlap, window)
        target = None if output is None else OutputPath.named(output)
        outputs = dict[str, "Array"]()
        with ExitStack() as stack:
            finder = FileFinder(stack, target.path if target else None)
            items = items_of(inputs, BulkTask.of(self.name, self._pool.description, signature), finder)
            if finder.inputs_passed_over:
                warnings.warn(str(finder.remark), stacklevel=2)
            job = BulkJob(self.name, self._pool, items, options)
            for remark in job.remarks:
                warnings.warn(remark, stacklevel=2)
            if target:
                job.run(target, [])
            else:
                job.require_counts("")
                with to_memory(outputs, job.task, job.rows) as sink:
                    job.run(None, [sink])
        if failures := job.failures:
            first = f"{failures[0].file}: {failures[0].error}"
            if sum(len(failure.rows) for failure in failures) == job.rows:
                raise InvalidInput(first)
            warnings.warn(
                f"Some rows got no answer; `failures` lists {len(failures)}. The first: {first}", stacklevel=2
            )
        return Outcome(job, outputs, top)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_in(pid: int, stack: ExitStack) -> None:
    """Close `stack`, but only in process `pid`, since a fork has none of the threads that closing waits for."""

    if os.getpid() != pid:
        return
    if threading.current_thread().name == "fieldmodel":
        # The garbage collector is running on the loop's own thread, which cannot wait for itself.
        threading.Thread(target=stack.close).start()
    else:
        stack.close()


def require_counts(least: int = 1, /, **values: object) -> None:
    for name, value in values.items():
        if value is not None and not (hasattr(value, "__index__") and value.__index__() >= least):
            raise UsageError(f"{name} must be a whole number, {least} or more.")


def _tile_size(tile: Any) -> tuple[int, int] | None:
    if tile is None or isinstance(tile, bool):
        return None
    sides = tile if isinstance(tile, tuple | list) and len(tile) == 2 else (tile, tile)
    for side in sides:
        require_counts(tile=side or 0)
    return int(sides[0]), int(sides[1])
