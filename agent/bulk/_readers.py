"""Reads arrays a few rows at a time, from a .npy, a .npz or memory, and fits them to a model's inputs."""

from __future__ import annotations

import math
import mmap
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from agent.errors import InvalidInput
from agent.host.files import release_pages
from agent.telemetry.capture_file import is_capture, read_capture
from model_contracts.tensors import ITEM_SIZES, STRING, Signature, TensorSpec, layout_of

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_SLAB_BYTES = 32 << 20
_DAMAGED = "It is cut short, or is not a numpy file of plain arrays. Save it with numpy.save."

# Gives the next so many rows.
Take = Callable[[int], "Array"]


class FileArray:
    """An array of which only the header has been read."""

    def __init__(self, path: str, member: str | None) -> None:
        self._path = path
        self._member = member
        with _reading(), ExitStack() as stack:
            file, size = self._open(stack)
            read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape: tuple[int, ...]
            self.dtype: np.dtype[Any]
            self.shape, self._fortran, self.dtype = read(file)
            self._offset = file.tell()
            self.item_bytes = self.dtype.itemsize
        if self.dtype.hasobject:
            raise InvalidInput("It holds Python objects, and only plain arrays are read. Save text with astype(str).")
        if self._offset + math.prod(self.shape) * self.dtype.itemsize > size:
            raise InvalidInput(_DAMAGED)

    def _open(self, stack: ExitStack) -> tuple[IO[bytes], int]:
        file = stack.enter_context(Path(self._path).open("rb"))  # noqa: SIM115
        if self._member is None:
            return file, Path(self._path).stat().st_size
        archive = stack.enter_context(zipfile.ZipFile(file))
        return stack.enter_context(archive.open(self._member)), archive.getinfo(self._member).file_size

    @contextmanager
    def opened(self) -> Iterator[Take]:
        with ExitStack() as stack:
            with _reading():
                file = self._open(stack)[0]
                if self._fortran and len(self.shape) > 1 and all(self.shape):
                    take: Take = _FortranReader(self._mapped(file, stack), self._offset, self.shape, self.dtype).take
                else:
                    file.seek(self._offset)
                    take = partial(self._next, file)
            yield take

    def _next(self, file: IO[bytes], count: int) -> Array:
        shape = (count, *self.shape[1:]) if self.shape else ()
        with _reading():
            return np.frombuffer(file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)

    def whole(self, stack: ExitStack) -> tuple[Array, Callable[[], None]]:
        """Mapped into memory, with a function that gives back the pages which have been read."""
        with _reading():
            mapped = self._mapped(self._open(stack)[0], stack)
            array = np.ndarray(self.shape, self.dtype, mapped, self._offset, order="F" if self._fortran else "C")
        return array, partial(release_pages, mapped)

    def _mapped(self, file: IO[bytes], stack: ExitStack) -> mmap.mmap:
        if self._member is not None:
            # A member of an archive cannot be mapped where it is.
            packed = file
            file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(packed, file)
            file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class _FortranReader:
    """In Fortran order each row is strewn over the whole file, so many rows are gathered in one pass."""

    def __init__(self, mapped: mmap.mmap, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._mapped = mapped
        self._shape = shape
        self._columns = np.frombuffer(mapped, dtype, math.prod(shape), offset).reshape(-1, shape[0])
        self._slab = self._columns[:, :0]
        self._at = 0

    def take(self, count: int) -> Array:
        columns = self._columns
        if count > self._slab.shape[1]:
            rows = min(max(count, _SLAB_BYTES // columns[:, 0].nbytes), self._shape[0] - self._at)
            self._slab = np.empty((len(columns), rows), columns.dtype)
            step = max(_SLAB_BYTES // columns[0].nbytes, 1)
            for first in range(0, len(columns), step):
                self._slab[first : first + step] = columns[first : first + step, self._at : self._at + rows]
                release_pages(self._mapped)
        taken = self._slab[:, :count]
        self._slab = self._slab[:, count:]
        self._at += count
        return np.ascontiguousarray(taken.reshape(*self._shape[:0:-1], count).T)


class MemoryArray:
    """An array that a Python caller gave."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype
        self.item_bytes = size_of(array) // max(array.size, 1)

    @contextmanager
    def opened(self) -> Iterator[Take]:
        rest = self._array

        def take(count: int) -> Array:
            nonlocal rest
            if not rest.ndim:
                return rest
            taken = rest[:count]
            rest = rest[count:]
            return taken

        yield take

    def whole(self, _: ExitStack) -> tuple[Array, Callable[[], None]]:
        return self._array, lambda: None


def size_of(array: Array) -> int:
    if array.dtype != object:
        return array.nbytes
    return sum(len(each) + 4 for each in array.flat if isinstance(each, bytes | str))


def arrays_in(path: str) -> dict[str, Callable[[], ArraySource]]:
    """Openers by array name, which is "" for a .npy. An archive may hold arrays that are unreadable and unwanted.

    A capture gives its inputs.
    """
    if is_capture(path):
        return {name: partial(MemoryArray, array) for name, array in read_capture(path).inputs.items()}
    with _reading(), Path(path).open("rb") as file:
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            return {"": partial(FileArray, path, None)}
        with zipfile.ZipFile(file) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
    if not members:
        raise InvalidInput("It is an archive with no numpy arrays in it. Unpack it, and name the folder.")
    return {name.removesuffix(".npy"): partial(FileArray, path, name) for name in members}


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"{error.strerror}." if error.strerror else _DAMAGED) from None
    except MemoryError:
        raise
    except Exception:
        raise InvalidInput(_DAMAGED) from None


ArraySource = FileArray | MemoryArray


class InputReader:
    """Reads an array in the shape that one input of the model takes."""

    def __init__(self, source: ArraySource, spec: TensorSpec, *, alone: bool, exact: bool) -> None:
        self._source = source
        self.dtype = wire_dtype(source.dtype, spec)
        self.shape = source.shape if exact else fitted_shape(source.shape, spec)
        is_size = not alone and spec.shape is None and spec.dtype == "int32" and len(self.shape) == 1
        # It goes whole with every row: a scalar, or the one size at which all masks are wanted.
        self.shared = not self.shape or (is_size and self.shape[0] in (2, 3))
        width = max(source.item_bytes, ITEM_SIZES.get(self.dtype, 1))
        self.row_bytes = 0 if self.shared else math.prod(self.shape[1:]) * width

    @contextmanager
    def opened(self) -> Iterator[Take]:
        with self._source.opened() as take:
            if self.shared or self.shape[0] == 1:
                stored_rows = self._source.shape[0] if self._source.shape else 1
                whole = take(stored_rows).reshape(self.shape)
                yield lambda _: whole
            else:
                yield lambda count: take(count).reshape(count, *self.shape[1:])


def wire_dtype(given: np.dtype, spec: TensorSpec) -> str:
    """The dtype in which to send an array.

    Numbers are cast to the input's dtype, since numpy makes 64-bit ones unless told otherwise. Integers that may be
    pixels are not cast to floats: the worker normalises pixels, and would take floats to be normalised already.
    """
    if given.kind in "OSU":
        return STRING
    if spec.dtype in (None, STRING):
        return given.name
    wanted = np.dtype(spec.dtype)
    may_be_pixels = spec.image is not None or (given == np.uint8 and wanted.kind == "f")
    is_integer = given.kind in "iub"
    if wanted.kind == "f":
        may_cast = given.kind == "f" or (is_integer and not may_be_pixels)
    else:
        may_cast = is_integer and wanted.kind in "iu"
    return wanted.name if may_cast else given.name


def fitted_shape(shape: tuple[int, ...], spec: TensorSpec) -> tuple[int, ...]:
    """People save one example without its batch axis, and gray pictures without their channel."""
    if spec.shape is None or len(shape) + 1 != len(spec.shape):
        return shape
    is_one_picture = len(shape) == 3 and shape[2] in (1, 3, 4) and shape[2] != spec.shape[2]
    if is_one_picture or spec.fits((1, *shape)):
        return (1, *shape)
    # Pixels may be of any size.
    is_gray = len(shape) == 3 and spec.image is not None and layout_of(spec).channels == 1
    return (*shape, 1) if is_gray or spec.fits((*shape, 1)) else (1, *shape)


def converted(array: Array, dtype: str, name: str) -> Array:
    if dtype == STRING:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype, copy=False)
    if array.dtype.kind in "iu" and array.dtype.name != dtype and not np.array_equal(result, array):
        raise InvalidInput(f"Input {name!r} is {dtype}, which cannot hold these {array.dtype.name} values exactly.")
    return result


def match_inputs(offered: Mapping[str, Callable[[], ArraySource]], signature: Signature) -> dict[str, ArraySource]:
    """Open an array for each input, by name. A single array goes to a single input, whatever it is called."""
    specs = signature.inputs
    if len(offered) == len(specs) == 1:
        return {specs[0].name: next(iter(offered.values()))()}
    if missing := [spec.name for spec in specs if spec.name not in offered]:
        has = "one array with no name" if "" in offered else ", ".join(map(repr, list(offered)[:20])) or "none"
        example = ", ".join(f"{spec.name}=..." for spec in specs)
        raise InvalidInput(
            f"The model needs an array named {missing[0]!r}, but this has {has}. "
            f"Give one for each input together, as numpy.savez(file, {example}) does."
        )
    return {spec.name: offered[spec.name]() for spec in specs}
