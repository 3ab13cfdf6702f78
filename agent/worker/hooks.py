"""Loads and calls a model folder's `preprocess` and `postprocess` functions.

Every error that comes from a hook, or from what a hook returned, names it, so that nobody looks for the fault in an
engine. The error also carries the name in a note, by which it is known after others have wrapped it.
"""

from __future__ import annotations

import builtins
import importlib
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from agent.errors import InvalidInput, TooLarge
from model_contracts.errors import ContractError
from model_contracts.tensors import as_array

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# The folder's modules live under this package, so that they may be called anything without meeting ours.
_PACKAGE = "_model_hooks"
_NOTE = "From the hook "


class Hook:
    def __init__(self, folder: Path, name: str, *, may_refuse: bool) -> None:
        """With `may_refuse`, a ValueError from the function is the caller's fault."""
        self._name = name
        self._may_refuse = may_refuse
        module, _, function = name.partition(":")
        _mount(folder)
        try:
            self._function = getattr(importlib.import_module(f"{_PACKAGE}.{module}"), function)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise self._error(ContractError, f"cannot be loaded: {_explain(error)}") from None

    def __call__(self, *arguments: Any) -> dict[str, Array]:
        try:
            given = self._function(*arguments)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            if self._may_refuse and isinstance(error, ValueError):
                raise self._error(InvalidInput, f"refused this input: {_explain(error)}") from None
            raise self._error(ContractError, f"failed: {_explain(error)}") from None
        if not isinstance(given, Mapping):
            raise self._error(ContractError, f"must return a dict of arrays, not {type(given).__name__}.")
        return {name: self._array(name, value) for name, value in given.items()}

    def _array(self, name: str, value: Any) -> Array:
        try:
            array = as_array(value)
        except ValueError:
            raise self._error(ContractError, f"gave {name!r} rows that differ in shape, so it is no array.") from None
        if array.dtype == object and array.ndim:
            for each in array.flat:
                if not isinstance(each, str | bytes | bytearray | memoryview):
                    raise self._error(ContractError, f"gave {name!r} a {type(each).__name__}. Give numbers or text.")
        return array

    @contextmanager
    def answering_for_its_result(self) -> Iterator[None]:
        """Around what checks or uses the arrays that it returned. An error there keeps its class and names the hook."""
        try:
            yield
        except (MemoryError, TooLarge):
            raise
        except (ContractError, InvalidInput) as error:
            raise self._error(type(error), f"gave what the model cannot use. {error}") from None

    def _error(self, kind: type[Exception], what: str) -> Exception:
        error = kind(f"The hook {self._name} {what}")
        error.add_note(_NOTE + self._name)
        return error


def using_result_of(hook: Hook | None) -> AbstractContextManager[None]:
    return hook.answering_for_its_result() if hook else nullcontext()


def hook_behind(error: BaseException) -> str | None:
    """The name of the hook from which this error, or one that led to it, came."""
    notes = (note for each in _chain(error) for note in getattr(each, "__notes__", ()))
    return next((note.removeprefix(_NOTE) for note in notes if note.startswith(_NOTE)), None)


def describe_cause(error: BaseException) -> str:
    """What was raised first, and where. It is fit for logs and reports, unlike a message, which may repeat an input."""
    *_, first = _chain(error)
    place = _place_in_hooks(first)
    hook = hook_behind(error)
    if hook and not place:
        return f"The hook {hook} gave what the model cannot use."
    return f"{f'The hook {hook}' if hook else 'It'} raised {type(first).__name__}{place}."


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _explain(error: BaseException) -> str:
    message = str(error).replace(f"{_PACKAGE}.", "")[:1000]
    return f"{type(error).__name__}: {message}{_place_in_hooks(error)}"


def _place_in_hooks(error: BaseException) -> str:
    """The last line of the model's own code that it passed through, in brackets. Empty if there is none."""
    package = sys.modules.get(_PACKAGE)
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = Path(frame.f_code.co_filename)
        if package and file.is_relative_to(package.__path__[0]):
            place = f" ({file.relative_to(package.__path__[0])}, line {line})"
    return place


def _mount(folder: Path) -> None:
    if _PACKAGE in sys.modules:
        return
    own = {path.stem for path in folder.iterdir() if path.suffix == ".py" or any(path.rglob("*.py"))}

    def import_own(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if level or top not in own:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{_PACKAGE}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{_PACKAGE}.{top}"]

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_own}
            super().exec_module(module)

    def find_in(path: str) -> FileFinder:
        if not Path(path).is_relative_to(folder):
            raise ImportError
        return FileFinder(path, (Loader, [".py"]))

    sys.path_hooks.insert(0, find_in)
    spec = ModuleSpec(_PACKAGE, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules[_PACKAGE] = module_from_spec(spec)
