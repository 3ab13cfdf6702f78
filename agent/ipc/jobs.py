"""What a builder is asked to do, and what it reports: one frame for each event."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from agent.errors import DeviceFault, ReleaseFault
from model_contracts.errors import ContractError
from model_contracts.release import Contents

CONTENTS_FILE = "contents.json"
BLOBS_FOLDER = "blobs"
BUILD_FOLDER = "build"
# In a job's `out`. A builder that fails leaves it, with its copy of the release's files.
WORK_FOLDER = "work"
RELEASE_FOLDER = "release"
SCAFFOLD_FILE = "model.toml"


class PackJob(msgspec.Struct, frozen=True, tag="pack"):
    """Model folder (or .zip) -> `out`/contents.json and `out`/blobs/<sha256>.

    With `check`, the contents are cut down to what the model reads, and are then built, as a device would
    build them, into `out`/build. Without it, no model code runs.
    """

    folder: str
    out: str
    check: bool
    exports: tuple[str, ...] = ("litert",)


class BuildJob(msgspec.Struct, frozen=True, tag="build"):
    """A contents.json and the folder that holds its blobs -> `out`/build."""

    contents: str
    blobs: str
    out: str
    # Besides TensorFlow's own.
    exports: tuple[str, ...] = ("litert",)


class ConvertJob(msgspec.Struct, frozen=True, tag="convert"):
    """A build, by its TensorFlow export -> `out`/build/`export`. No model code runs."""

    folder: str
    out: str
    export: str


class ScaffoldJob(msgspec.Struct, frozen=True, tag="scaffold"):
    """Model folder -> `out`/model.toml."""

    folder: str
    out: str


Job = PackJob | BuildJob | ConvertJob | ScaffoldJob


def is_of_ready_file(job: Job) -> bool:
    """Only such a job can be done without TensorFlow."""
    # Reading model folders is no part of a daemon's start.
    from model_contracts.folder import is_ready_file, own_ready_files, read_config

    if isinstance(job, BuildJob):
        return is_ready_file(msgspec.json.decode(Path(job.contents).read_bytes(), type=Contents).config.graph.file)
    # The job itself will say what is wrong.
    with suppress(ContractError):
        if isinstance(job, PackJob):
            return is_ready_file(read_config(Path(job.folder)).graph.file)
        if isinstance(job, ScaffoldJob):
            return bool(own_ready_files(Path(job.folder)))
    return False


# "start": only our code and TensorFlow's has run. "import" and "define": the model's own code is running.
# "convert": build.json is already complete and says that this export failed, so dying now costs only that engine.
StageName = Literal["start", "read", "import", "define", "restore", "probe", "export", "convert"]


class Stage(msgspec.Struct, frozen=True, tag="stage"):
    name: StageName


class JobFailed(msgspec.Struct, frozen=True, tag="failed"):
    message: str
    # "device" for lack of memory or disk, an I/O error or a broken installation.
    fault: Literal["release", "device"]

    def as_error(self) -> DeviceFault | ReleaseFault:
        return DeviceFault(self.message) if self.fault == "device" else ReleaseFault(self.message)


class CheckpointChoice(msgspec.Struct, frozen=True):
    """Which weights were taken, of a folder that has several or that asks for the latest."""

    taken: str
    # With weights = "latest": how many there are, and the later ones that cannot be read.
    among: int = 0
    unfinished: tuple[str, ...] = ()
    # The latest that has overtaken a named one.
    newer: str | None = None


class Done(msgspec.Struct, frozen=True, tag="done"):
    # Of a PackJob: tensors and files of the model folder that were left out of the contents.
    ignored_variables: tuple[str, ...] = ()
    ignored_files: tuple[str, ...] = ()
    # Also of a PackJob.
    checkpoint: CheckpointChoice | None = None
    gives_one_answer: bool = False


Event = Stage | JobFailed | Done
