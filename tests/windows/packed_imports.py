"""Imports installed modules from one file of bytecode, in the tests' Python for Windows.

Under Wine, finding and reading a module takes dozens of calls to another process, and TensorFlow has three thousand.
Run this on Linux with that Python's `Lib` to write the file. Nothing that is shipped uses it.
"""

import _imp
import marshal
import mmap
import os
import sys
from importlib import machinery, util

PACK = "bytecode.pack"
PYTHON_FOR_WINDOWS = "cpython-311"
PYC_HEADER = 16
# The table of contents comes last, and then its place in this many bytes.
PLACE = 8


class Loader(machinery.SourceFileLoader):
    def __init__(self, name, path, bytecode):
        super().__init__(name, path)
        self._bytecode = bytecode

    def get_code(self, fullname):
        code = marshal.loads(self._bytecode)
        # It was compiled on Linux, under another path.
        _imp._fix_co_filename(code, self.path)
        return code


class Finder(machinery.FileFinder):
    """Looks in one folder. What is not in the pack, such as an extension, is found as usual."""

    def __init__(self, folder, modules, pack):
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        )
        self._modules = modules
        self._pack = pack

    def find_spec(self, fullname, target=None):
        entry = self._modules.get(fullname.rpartition(".")[2])
        if entry is None:
            return super().find_spec(fullname, target)
        file, start, end = entry
        path = f"{self.path}\\{file}"
        return util.spec_from_file_location(fullname, path, loader=Loader(fullname, path, self._pack[start:end]))


def use():
    lib = os.path.dirname(os.__file__)  # noqa: PTH120
    with open(f"{lib}\\{PACK}", "rb") as file:  # noqa: PTH123
        pack = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    folders = marshal.loads(pack[int.from_bytes(pack[-PLACE:]) : -PLACE])

    def finder_for(folder):
        modules = folders.get(folder.removeprefix(lib)) if folder.startswith(lib) else None
        if modules is None:
            raise ImportError
        return Finder(folder, marshal.loads(modules), pack)

    sys.path_hooks.insert(0, finder_for)
    sys.path_importer_cache.clear()


def write(lib):
    # Not at the top, or every start would import it the slow way.
    from pathlib import Path

    lib = Path(lib)
    folders = {}
    with (lib / f"{PACK}.new").open("wb") as pack:
        # Sorted, so that a package comes first and wins over a module of its name, as it does in Python.
        for source in sorted(lib.rglob("*.py")):
            compiled = source.parent / "__pycache__" / f"{source.stem}.{PYTHON_FOR_WINDOWS}.pyc"
            module = source.parent if source.name == "__init__.py" else source.with_suffix("")
            if compiled.exists() and not any(module.parent.glob(f"{module.name}.*pyd")):
                start = pack.tell()
                pack.write(compiled.read_bytes()[PYC_HEADER:])
                folder = "".join(f"\\{part}" for part in module.parent.relative_to(lib).parts)
                file = "\\".join(source.relative_to(module.parent).parts)
                folders.setdefault(folder, {}).setdefault(module.name, (file, start, pack.tell()))
        place = pack.tell()
        marshal.dump({folder: marshal.dumps(modules) for folder, modules in folders.items()}, pack)
        pack.write(place.to_bytes(PLACE))
    Path(pack.name).replace(lib / PACK)


if __name__ == "__main__":
    write(sys.argv[1])
