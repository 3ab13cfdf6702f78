"""A model.toml in the making: its values, which of them the user must confirm, and its text."""

import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agent.builder.blobs import Array
from agent.builder.folder import Folder
from agent.ipc.jobs import SCAFFOLD_FILE
from model_contracts.errors import ContractError
from model_contracts.folder import default_name, is_ready_file, open_zip
from model_contracts.labels import parse_labels
from model_contracts.tensors import FREE, Tensor, TensorSpec

UNKNOWN_SHAPE = "nothing in the folder says; write the input's sizes, with -1 for a free one"

_LABELS_NAME = re.compile(r"(label|class|synset|categor)[^/]*\.(txt|csv|json|pbtxt)$|\.names$", re.IGNORECASE)
_LONGEST_LABELS = 2**22


@dataclass
class TemplateTable:
    values: dict[str, Any] = field(default_factory=dict)
    # What the user must confirm, by key.
    to_confirm: dict[str, str] = field(default_factory=dict)
    # Lines of comment to follow the values.
    notes: list[str] = field(default_factory=list)

    def set(self, key: str, value: Any, to_confirm: str | None = None) -> None:
        if value is not None and value != {}:
            self.values[key] = value
            self.to_confirm[key] = to_confirm or ""


@dataclass
class TensorTable(TemplateTable):
    """An input or an output."""

    spec: TensorSpec = field(default_factory=lambda: TensorSpec(""))
    name: str = ""
    # Whether the model finds it by order or node, so that any name will do.
    free_name: bool = True


@dataclass
class Template:
    graph: TemplateTable = field(default_factory=TemplateTable)
    inputs: list[TensorTable] = field(default_factory=list)
    outputs: list[TensorTable] = field(default_factory=list)
    # Further tables, by title.
    tables: dict[str, TemplateTable] = field(default_factory=dict)
    # Nodes that become outputs if the samples turn out to hold their values.
    spares: list[str] = field(default_factory=list)
    # Whether the model has names of its own, and also matches a whole set of others by order, as Keras does.
    named_by_order: bool = False
    # Why `check` will not pass as it stands.
    problem: str | None = None

    @classmethod
    def of_inputs(cls, specs: Iterable[TensorSpec]) -> "Template":
        """Inputs that are passed to an entry, and its one output."""
        template = cls()
        for spec in specs:
            template.inputs.append(TensorTable(name=spec.name, spec=spec))
            template.inputs[-1].set("dtype", spec.dtype)
            template.inputs[-1].set("shape", spec.shape)
        template.outputs += [TensorTable(name="output")] if template.inputs else []
        return template


def unique(name: str, template: Template) -> str:
    taken = {end.name for end in (*template.inputs, *template.outputs)}
    return next(each for each in (name, *(f"{name}_{n}" for n in range(1, len(taken) + 1))) if each not in taken)


def spec_of(array: Array) -> TensorSpec:
    # np.savez keeps float64 unless told otherwise, but networks rarely take it.
    dtype = Tensor.from_array(array).dtype.replace("float64", "float32")
    return TensorSpec("", dtype, array.shape and (FREE, *array.shape[1:]))


def label_files(folder: Folder) -> dict[str, list[str]]:
    found = {}
    for name in filter(_LABELS_NAME.search, folder.files):
        with contextlib.suppress(ContractError):
            if folder.files[name].stat().st_size < _LONGEST_LABELS:
                found[name] = parse_labels(folder.files[name].read_bytes(), name)
    return found


def add_labels(template: Template, folder: Folder) -> None:
    # A detector's labels go with its result.
    files = {} if template.tables.get("results", TemplateTable()).values else label_files(folder)
    for name, labels in files.items():
        # A file that is numbered from 1 may or may not leave class 0 to a background.
        counts = {len(labels), len(labels) - (labels[0] == "")}
        ends = [end for end in template.outputs if "labels" not in end.values]
        fitting = [end for end in ends if len(end.spec.shape or ()) > 1 and (end.spec.shape or ())[-1] in counts]
        named = [end for end in fitting if end.name.lower() in name.lower()]
        if fitting:
            is_sure = named or len(fitting) == 1
            (named or fitting)[0].set("labels", name, None if is_sure else "are these this output's labels?")


def write_scaffold(template: Template, folder: Path, out: Path) -> None:
    (out / SCAFFOLD_FILE).write_text(render(model_name(folder), template), encoding="utf-8")


def model_name(path: Path) -> str:
    return default_name(_folder_name(path))


def _folder_name(path: Path) -> str:
    if path.is_dir():
        return path.resolve().name
    if is_ready_file(path.name):
        return path.stem
    with open_zip(path) as (_, top, _members):
        return top or path.stem


def render(name: str, template: Template) -> str:
    blocks = [f"name = {_toml(name)}"]
    if template.problem:
        blocks.insert(0, _comment(f"CONFIRM: this file was tried, and needs mending. {template.problem}"))
    if template.graph.values or template.graph.notes:
        blocks.append(_block("graph", template.graph))
    blocks += [_block(f"inputs.{_key(end.name)}", end) for end in template.inputs]
    blocks += [_block(f"outputs.{_key(end.name)}", end) for end in template.outputs]
    blocks += [_block(title, table) for title, table in template.tables.items()]
    return "\n\n".join(blocks) + "\n"


def _block(title: str, table: TemplateTable) -> str:
    # A table of notes alone is a suggestion.
    is_suggestion = table.notes and not table.values and not isinstance(table, TensorTable)
    lines = [] if is_suggestion else [f"[{title}]"]
    for key, value in table.values.items():
        to_confirm = table.to_confirm[key]
        line = f"{_key(key)} = {_toml(value)}"
        lines.append(f"{line}  {_comment(f'CONFIRM: {to_confirm}')}" if to_confirm else line)
    return "\n".join([*lines, *map(_comment, table.notes)])


def _comment(text: str) -> str:
    """On one line, whatever the model's code or file names put into it."""
    return "# " + " ".join("".join(each if each.isprintable() else " " for each in text).split())


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(str(key))} = {_toml(each)}' for key, each in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
