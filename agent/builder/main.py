"""The builder's entry: does one job in this process, and reports how it went."""

import gc
import os
import shutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from agent.builder.faults import as_failure
from agent.errors import DeviceFault
from agent.host import mapped_pages
from agent.ipc.jobs import (
    BUILD_FOLDER,
    WORK_FOLDER,
    BuildJob,
    ConvertJob,
    Done,
    Event,
    Job,
    PackJob,
    ScaffoldJob,
    Stage,
    is_of_ready_file,
)

# Does a job, given the folders for its results and for its scratch files.
_Doer = Callable[[Job, Path, Path, Callable[[Event], None]], Done]


def main(job: Job, report: Callable[[Event], None]) -> None:
    """Report stages, and then exactly one Done or JobFailed."""
    report(Stage("start"))
    try:
        do = _start_for_ready_file() if is_of_ready_file(job) else _start_tensorflow()
        out = Path(job.out).absolute()
        work = out.resolve() / WORK_FOLDER
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(parents=True)
        result: Event = do(job, out, work, report)
        # After a failure it stays, so that the installer can tell whether the files in it were damaged.
        shutil.rmtree(work, ignore_errors=True)
    except BaseException as error:
        traceback.print_exc()
        result = as_failure(error)
    report(result)


def _start_for_ready_file() -> _Doer:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from agent.builder.ready import pipeline

    def do(job: Job, out: Path, work: Path, report: Callable[[Event], None]) -> Done:
        if isinstance(job, PackJob):
            return pipeline.pack(Path(job.folder).absolute(), out, work, job.check, report)
        if isinstance(job, ScaffoldJob):
            from agent.builder.scaffold.ready import scaffold_ready_file

            scaffold_ready_file(Path(job.folder).absolute(), out, work, report)
            return Done()
        assert isinstance(job, BuildJob)
        pipeline.build_release(Path(job.contents), Path(job.blobs), out / BUILD_FOLDER, work, report)
        return Done()

    return do


def _start_tensorflow() -> _Doer:
    import_runtime()
    return _do


def import_runtime() -> None:
    """Import TensorFlow, without starting any of its threads, so that the process can still fork."""
    # TF1's layers and cells live in Keras 2. Models in Keras 3 get that by its own name.
    os.environ.update(TF_USE_LEGACY_KERAS="1", KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="-1")
    os.environ.update(ENABLE_RUNTIME_UPTIME_TELEMETRY="0", ORT_DISABLE_TELEMETRY="1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    sys.dont_write_bytecode = True
    # The import makes a million objects that stay, and collections would walk them again and again.
    gc.disable()
    try:
        # Loading TensorFlow maps 450 MB of its libraries, and a build uses a fifth of that.
        with mapped_pages.releasing_pages():
            import agent.builder.packing  # noqa: F401
    except MemoryError:
        raise
    except Exception as error:
        raise DeviceFault(f"TensorFlow cannot be imported ({error}). Install fieldmodel again.") from error
    finally:
        gc.freeze()
        gc.enable()


def _do(job: Job, out: Path, work: Path, report: Callable[[Event], None]) -> Done:
    # These import TensorFlow, which `import_runtime` has prepared for.
    from agent.builder.packing import pack
    from agent.builder.pipeline import build_release, convert
    from agent.builder.scaffold.choosing import scaffold

    match job:
        case PackJob():
            return pack(Path(job.folder).absolute(), out, work, job.check, job.exports, report)
        case BuildJob():
            contents = Path(job.contents).absolute()
            blobs = Path(job.blobs).absolute()
            build_release(contents, blobs, out / BUILD_FOLDER, work, job.exports, report)
        case ConvertJob():
            convert(Path(job.folder).absolute(), job.export, out / BUILD_FOLDER / job.export, report)
        case ScaffoldJob():
            scaffold(Path(job.folder).absolute(), out, work, report)
    return Done()
