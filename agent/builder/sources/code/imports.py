"""Imports a model's files under a package of their own, so that their names never meet ours or TensorFlow's."""

import ast
import builtins
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorflow.python.autograph.core import config as autograph_config

from agent.builder.sources import compat
from agent.builder.sources.code import scripts, statements
from agent.builder.sources.compat import python2
from agent.builder.sources.compat.patches import ModuleProxy
from agent.builder.sources.compat.python import BUILTINS
from agent.builder.sources.compat.python2_syntax import ParsedFile, has_future, parse
from agent.builder.sources.compat.stubs import TRAINING_LIBRARIES, MissingModule, Stub, UnknownModule, is_helper_name
from model_contracts.model_code import FOR_DEFINITIONS

PACKAGE = "model_folder"


class Importer:
    """Serves as `__import__` in the model's files, and as the finder of those files."""

    def __init__(self, root: Path, libraries: Mapping[str, Any], model: str, is_python2: bool) -> None:
        self.root = root
        # Those that have been run.
        self.files: list[Path] = []
        # A file was read as Python 2 or only in part, or imported the folder by name, or model.toml names an object.
        self.is_old = False
        self.python2 = python2.Python2Semantics()
        self._is_python2 = is_python2
        self._python2_files: set[str] = set()
        self._python2_modules = python2.modules()
        # What the folder was called on the trainer's machine.
        self._own_names = {_plain(model)}
        # Installed here and imported, but not on every device.
        self.extras: set[str] = set()
        # Missing, and neither a well-known library nor named like a helper.
        self.unknown: set[str] = set()
        # Names that have no value, since the data or the library that gives it is missing.
        self.skipped: dict[str, Exception] = {}
        self.builtins = {**vars(builtins), **BUILTINS, "__import__": self._import}
        self._libraries = {
            **libraries,
            "importlib": ModuleProxy("importlib", importlib, import_module=self._import_module),
        }
        self._package = importlib.util.module_from_spec(ModuleSpec(PACKAGE, None, is_package=True))
        self._package.__path__ = [str(root)]
        vars(self._package)["__getattr__"] = self._from_package
        self._rules = autograph_config.CONVERSION_RULES

    def __enter__(self) -> "Importer":
        self._path = list(sys.path)
        sys.modules[PACKAGE] = self._package
        sys.meta_path.insert(0, self)
        _keep_from_autograph(compat.__name__)
        importlib.invalidate_caches()
        return self

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)
        sys.path[:] = self._path
        autograph_config.CONVERSION_RULES = self._rules
        for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
            del sys.modules[name]

    def load(self, name: str, needed: Collection[str] | None = None) -> ModuleType:
        """A module of the model's, by its dotted path from the model folder.

        Of one that would train a model if it were imported, only what defines the names `needed` is run. If that is
        empty, the script is run without its training.
        """
        file = self._file_of(name)
        if needed is not None and file and scripts.trains(_source(file).tree):
            return self.load_part(name, needed)
        return _import_own(f"{PACKAGE}.{name}")

    def load_part(self, name: str, needed: Collection[str]) -> ModuleType:
        file = self._file_of(name)
        if file is None or f"{PACKAGE}.{name}" in sys.modules:
            return self.load(name)
        self.is_old = True
        module = ModuleType(f"{PACKAGE}.{name}:{len(self.files)}")
        vars(module).update(__file__=str(file), __package__=f"{PACKAGE}.{name}".rpartition(".")[0])
        sys.modules[module.__name__] = module
        self._run(module, file, needed)
        return module

    def _file_of(self, name: str) -> Path | None:
        path = self.root.joinpath(*name.split("."))
        return next((file for file in (path / "__init__.py", Path(f"{path}.py")) if file.is_file()), None)

    def _run(self, module: ModuleType, file: Path, needed: Collection[str] | None = None) -> None:
        """Always from the source: cached bytecode is neither trusted nor left behind."""
        self.files.append(file)
        source = _source(file)
        tree = source.tree
        if needed is not None:
            tree = scripts.part_for(tree, needed) if needed else scripts.without_training(tree)
        vars(module)["__builtins__"] = self.builtins
        if source.has_old_syntax or (self._is_python2 and source.python != "3"):
            self.is_old = True
            self._python2_files.add(str(file))
            tree = python2.with_old_meanings(tree)
            vars(module)["__builtins__"] = self.builtins | self.python2.builtins()
            # AutoGraph would compile the file's own text again, as Python 3.
            _keep_from_autograph(PACKAGE)
        statements.run(tree, file, vars(module), self.skipped)

    def _from_package(self, name: str) -> Any:
        """The folder's own __init__.py is run only if something is asked of it, since most are empty."""
        file = self.root / "__init__.py"
        if not name.startswith("__") and self._exists([name]):
            return self.load(name)
        if not name.startswith("__") and file.is_file() and file not in self.files:
            self._run(self._package, file)
            return getattr(self._package, name)
        raise AttributeError(f"the model folder has no module or attribute {name!r}")

    def _exists(self, parts: Sequence[str]) -> bool:
        folder = self.root.joinpath(*parts)
        return self._file_of(".".join(parts)) is not None or (folder.is_dir() and any(folder.glob("*.py")))

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{PACKAGE}."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self._run)
        return spec

    def _import_module(self, name: str, package: str | None = None) -> Any:
        if name.startswith((".", f"{PACKAGE}.")):
            return importlib.import_module(name, package)
        return self._import(name, sys._getframe(1).f_globals, None, ("__name__",))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> Any:
        caller = sys._getframe(1)
        if level or name.partition(".")[0] == PACKAGE:
            return _import_own_from(name, globals, fromlist, level)
        top = name.partition(".")[0]
        home = self._home(top, Path(caller.f_code.co_filename))
        if home:
            module = _import_own_from(f"{home}.{name}", None, fromlist or ("__name__",), 0)
            return module if fromlist else sys.modules[f"{home}.{top}"]
        # Code that is ready for an import to fail has its own way on.
        lenient = caller.f_lineno not in _guarded_lines(caller.f_code.co_filename)
        if top == name and top in self._python2_modules and caller.f_code.co_filename in self._python2_files:
            return self._python2_modules[top]
        if top in self._libraries:
            return self._import_library(name, fromlist, lenient)
        depth = self._own_depth(name.split("."), fromlist or (), Path(caller.f_code.co_filename))
        if depth:
            return self._import_by_own_name(name.split("."), depth, fromlist)
        return self._import_installed(name, fromlist, lenient)

    def _own_depth(self, parts: list[str], fromlist: Sequence[str], importer: Path) -> int:
        """How many of the first parts name the model folder itself, as in `from project.layers import block`.

        The folder's name does not reach a device, and a download often changes it. So what counts is that the rest of
        the import fits the folder's files.
        """
        top = parts[0]
        if top in sys.modules or top in TRAINING_LIBRARIES or importlib.util.find_spec(top):
            return 0
        for depth in range(1, len(parts) + 1):
            inner = parts[depth:]
            if _plain(parts[depth - 1]) in self._own_names and (not inner or self._exists(inner)):
                return depth
            file = self._file_of(".".join(inner)) if inner else None
            defined = scripts.defined_names(_source(file).tree) | {"*"} if file and file != importer else set()
            files = {each: self._file_of(".".join([*inner, each])) for each in fromlist}
            found = [each in defined or files[each] not in (None, importer) for each in fromlist]
            if all(found) and (found or defined):
                return depth
        return 0

    def _import_by_own_name(self, parts: list[str], depth: int, fromlist: Sequence[str] | None) -> Any:
        self.is_old = True
        self._own_names.add(_plain(parts[depth - 1]))
        module = _import_own_from(".".join([PACKAGE, *parts[depth:]]), None, fromlist, 0)
        for place in reversed(range(1, 1 if fromlist else depth)):
            module = ModuleProxy(parts[place - 1], **{parts[place]: module})
        return module

    def _home(self, top: str, importer: Path) -> str | None:
        """The package of ours in which `top` is found: as from a script in the folder, or beside the importer."""
        if top in sys.builtin_module_names:
            return None
        added = [Path(entry).absolute() for entry in sys.path if entry not in self._path]
        inside = [self.root, *(entry.resolve() for entry in added), *importer.parents]
        # Python 2 looked beside the importer before anywhere else.
        is_relative = str(importer) in self._python2_files and importer.stem != top
        if is_relative and not has_future(_source(importer).tree, "absolute_import"):
            neighbour = PathFinder.find_spec(top, [str(importer.parent)])
            if neighbour and neighbour.origin:
                return self._mount(importer.parent)
        for folder in dict.fromkeys(folder for folder in inside if folder.is_relative_to(self.root)):
            spec = PathFinder.find_spec(top, [str(folder)])
            # An installed module wins over a folder of data, and over a neighbour inside a package.
            weak = spec is not None and (spec.origin is None or (folder != self.root and _is_package(folder)))
            if spec and not (weak and self._is_installed(top)):
                return self._mount(folder)
        return None

    def _mount(self, folder: Path) -> str:
        parts = folder.relative_to(self.root).parts
        if all(part.isidentifier() for part in parts):
            return ".".join((PACKAGE, *parts))
        name = f"{PACKAGE}._{'/'.join(parts).encode().hex()}"
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
            sys.modules[name].__path__ = [str(folder)]
        return name

    def _is_installed(self, top: str) -> bool:
        return top in sys.stdlib_module_names or (top in FOR_DEFINITIONS and top != "model_contracts")

    def _import_library(self, name: str, fromlist: Sequence[str] | None, lenient: bool) -> Any:
        top, *rest = name.split(".")
        module = self._libraries[top]
        for depth in range(1, len(rest) + 1):
            module = _member(module, ".".join([top, *rest[:depth]]), lenient)
        if not fromlist:
            return self._libraries[top]
        return ModuleProxy(
            name, module, **{each: _member(module, f"{name}.{each}", lenient) for each in fromlist if each != "*"}
        )

    def _import_installed(self, name: str, fromlist: Sequence[str] | None, lenient: bool) -> Any:
        top = name.partition(".")[0]
        try:
            # Our own packages are not the model's to import: it means a file of its own that was left behind.
            if top == "agent":
                raise ModuleNotFoundError(name=top)
            module = builtins.__import__(name, fromlist=fromlist or ())
        except ImportError as error:
            if top in TRAINING_LIBRARIES and lenient:
                return ModuleProxy(name, Stub(name)) if fromlist else Stub(top)
            if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == top:
                if not lenient or is_helper_name(top) or "*" in (fromlist or ()):
                    raise MissingModule(name) from None
                self.unknown.add(top)
                return ModuleProxy(name, UnknownModule(name, name)) if fromlist else UnknownModule(top, name)
            raise
        if top not in FOR_DEFINITIONS:
            self.extras.add(top)
        return ModuleProxy(name, module, Stub(name)) if top in TRAINING_LIBRARIES and fromlist and lenient else module


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, run: Callable[[ModuleType, Path], None]) -> None:
        super().__init__(name, path)
        self._run = run

    def exec_module(self, module: ModuleType) -> None:
        self._run(module, Path(self.path))


def _keep_from_autograph(package: str) -> None:
    autograph_config.CONVERSION_RULES = (autograph_config.DoNotConvert(package), *autograph_config.CONVERSION_RULES)


def _source(file: Path) -> ParsedFile:
    return parse(file.read_bytes(), str(file))


def _plain(name: str) -> str:
    """The same for a package and for the folder that a download of it unpacks to."""
    return re.sub(r"[-_](master|main)$|[-_.]", "", name.lower())


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").exists()


def _import_own(name: str) -> ModuleType:
    module: ModuleType = _import_own_from(name, None, ("__name__",), 0)
    return module


def _import_own_from(name: str, globals: Any, fromlist: Sequence[str] | None, level: int) -> Any:
    try:
        return builtins.__import__(name, globals, None, fromlist or (), level)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(f"{PACKAGE}."):
            raise
        raise MissingModule((error.name or "").removeprefix(f"{PACKAGE}.")) from None


def _member(module: Any, path: str, lenient: bool) -> Any:
    """The last part of `path`: an attribute of `module`, a submodule not yet imported, or else a stand-in."""
    name = path.rpartition(".")[2]
    if hasattr(module, name):
        return getattr(module, name)
    try:
        if path.partition(".")[0] == "keras" and module.__name__.startswith("tf_keras"):
            return importlib.import_module(f"{module.__name__}.{name}")
        if ".keras." not in f".{path}":
            return importlib.import_module(path)
    except ImportError:
        pass
    if not lenient:
        raise ModuleNotFoundError(f"No module named {path!r}", name=path)
    return Stub(path)


@functools.cache
def _guarded_lines(filename: str) -> set[int]:
    try:
        tree = _source(Path(filename)).tree
    except (OSError, SyntaxError):
        return set()
    blocks = [node.body for node in ast.walk(tree) if isinstance(node, ast.Try) and node.handlers]
    return {line for body in blocks for line in range(body[0].lineno, (body[-1].end_lineno or 0) + 1)}
