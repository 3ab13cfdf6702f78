"""Engines run a build's export.

Each is a module here with a function `load(spec: EngineSpec) -> Engine`, and a line in
`model_contracts.engines.ENGINES` that names the module. A worker imports only the one that it runs.
"""

from importlib import import_module
from pathlib import Path

from agent.engines.base import Engine, EngineSpec, Unusable
from agent.host import mapped_pages
from model_contracts.build import Build
from model_contracts.engines import ENGINES, Delegate

__all__ = ["Engine", "Unusable", "load"]


def load(engine: str, folder: Path, build: Build, threads: int, delegate: Delegate | None = None) -> Engine:
    """Load one of `ENGINES` on its export from the build in `folder`."""
    module = import_module(f"{__name__}.{ENGINES[engine].module}")
    # Most pages of the runtime's libraries, and of numpy's, were needed only to load them.
    mapped_pages.release_pages()
    loaded: Engine = module.load(EngineSpec(engine, folder.absolute(), build, threads, delegate))
    return loaded
