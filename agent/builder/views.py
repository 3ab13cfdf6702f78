"""Adds the signatures that model.toml declares ("views"), and the code of their hooks, to a release and to a build.

A view wraps one of the model's own signatures. Its hooks run in a worker, which can read nothing but its build and may
have no TensorFlow, so their files are copied into the build and their imports are checked here.
"""

import ast
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from agent.builder.columns import check_columns, with_columns_and_rates
from agent.builder.detectors.results import with_detectors
from agent.builder.faults import listed
from model_contracts.build import CASES_FOLDER, HOOKS_FOLDER, Build
from model_contracts.config import ModelConfig
from model_contracts.errors import ContractError
from model_contracts.model_code import FOR_HOOKS
from model_contracts.release import DETECTIONS, STREAMS, Contents, with_shadow
from model_contracts.state import as_called
from model_contracts.tensors import ImageSpec, Signature, layout_of
from model_contracts.views import View, complete, presented


def with_views(contents: Contents) -> Contents:
    """Where no model code has run, the graph's signatures are only as far known as model.toml declares them."""
    config = contents.config
    graph = with_columns_and_rates(contents.signatures, config)
    own = [as_called(signature, config.signatures) for signature in graph]
    names = {signature.name for signature in own}
    known = [view for view in config.signatures if own and (view.of is None or view.of in names)]
    requires = list(contents.requires)
    if any(each.image and each.image != ImageSpec(each.image.range) for each in config.inputs):
        requires.append("images")
    if config.signatures:
        requires.append("signatures")
    if any(view.detections for view in config.signatures):
        requires.append(DETECTIONS)
    if config.state or any(signature.state for signature in own):
        requires.append(STREAMS)
    signatures = presented(_completed(known, own, config), own)
    return with_shadow(replace(contents, signatures=signatures, requires=tuple(requires)), config.shadow)


def add_views(build: Build, contents: Contents, root: Path, folder: Path) -> Build:
    """`root` holds the release's files, and `folder` the build."""
    build = replace(build, signatures=with_columns_and_rates(build.signatures, contents.config))
    for signature in build.signatures:
        for spec in signature.inputs:
            if spec.image:
                # Raises if the input's shape cannot hold an image.
                layout_of(spec)
    own = [as_called(signature, contents.config.signatures) for signature in build.signatures]
    views = _completed(contents.config.signatures, own, contents.config)
    check_columns(presented(views, own))
    if not views and not any(signature.state for signature in own):
        return build
    if any(view.detections for view in views):
        views, build = with_detectors(views, build, root, folder / CASES_FOLDER)
    if any(view.hooks for view in views):
        for file in contents.files:
            target = folder / HOOKS_FOLDER / file.path
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / file.path, target)
    viewed = replace(
        build,
        signatures=presented(views, own),
        findings=build.findings | {view.name: build.findings[str(view.of)] for view in views},
        views=views,
        graph=replace(build, cases=(), variables_used=(), warnings=()),
    )
    return replace(viewed, labels=viewed.labels_of(viewed.signatures[0].name))


def _completed(views: Sequence[View], graph: Sequence[Signature], config: ModelConfig) -> tuple[View, ...]:
    return tuple(complete(view, graph, [each.name for each in config.outputs if each.labels]) for view in views)


def hook_files(config: ModelConfig, files: Mapping[str, Path]) -> set[str]:
    """The modules of the hooks, and those of the folder that they import."""
    pending = [hook.partition(":")[0] for view in config.signatures for hook in view.hooks]
    for module in pending:
        stem = module.replace(".", "/")
        if f"{stem}.py" not in files and f"{stem}/__init__.py" not in files:
            raise ContractError(f"model.toml names a hook in {module!r}, but the folder has no {stem}.py.")
    found: set[str] = set()
    while pending:
        parts = pending.pop().split(".")
        stems = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
        candidates = {stem + ending for stem in stems for ending in (".py", "/__init__.py")}
        for name in (candidates & files.keys()) - found:
            found.add(name)
            pending += _imports(name, files[name].read_bytes())
    return found


def hook_warnings(contents: Contents, root: Path) -> list[str]:
    """Names what the hooks import that a device may lack."""
    files = {file.path: root / file.path for file in contents.files}
    own = {path.partition("/")[0].removesuffix(".py") for path in files}
    imported = set()
    for name in hook_files(contents.config, files):
        imported |= {module.partition(".")[0] for module in _imports(name, files[name].read_bytes())}
    foreign = sorted(imported - own - FOR_HOOKS)
    if not foreign:
        return []
    return [f"A hook imports {listed(foreign)}, which a device may not have. Use numpy and the standard library."]


def _imports(name: str, source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source, name)
    except (SyntaxError, ValueError) as error:
        raise ContractError(f"{name}, which a hook needs, is not valid Python 3: {error}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = name.split("/")[: -node.level] if node.level else []
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)
