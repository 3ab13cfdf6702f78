"""Turns what a Python caller gives into a job's items."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from agent.bulk._arrays import choose
from agent.bulk._finding import Finder
from agent.bulk._stored import Held
from agent.bulk._terms import Item, Task
from agent.errors import InvalidInput


def items_of(inputs: Any, task: Task, finder: Finder) -> list[Item]:
    if not (isinstance(inputs, Mapping) or hasattr(inputs, "__array__") or hasattr(inputs, "__array_interface__")):
        if not (_is_file(inputs) or isinstance(inputs, Iterable)):
            raise InvalidInput(f"Give arrays, paths, patterns or images' bytes, not {type(inputs).__name__}.")
        inputs = [inputs] if _is_file(inputs) else list(inputs)
        if all(map(_is_file, inputs)):
            return [item for index, each in enumerate(inputs) for item in _files(each, index, finder)]
    named = inputs if isinstance(inputs, Mapping) else {"": inputs}
    offered = {name: lambda name=name: _held(named[name]) for name in named}
    return [Item("array", is_array=True, sources=choose(offered, task.signature))]


def _is_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(value, "read")


def _files(value: Any, index: int, finder: Finder) -> list[Item]:
    if isinstance(value, str | os.PathLike):
        return finder.find([os.fsdecode(value)])
    if hasattr(value, "encoding"):
        raise InvalidInput("A file was opened as text. Give its path, or open it with 'rb'.")
    data = bytes(value.read() if hasattr(value, "read") else value)
    return [Item(f"image-{index}", size=len(data), data=data)]


def _held(value: Any) -> Held:
    is_bytes = isinstance(value, list | tuple) and value and isinstance(value[0], bytes)
    try:
        return Held(np.array(value, object) if is_bytes else np.asarray(value))
    except ValueError:
        raise InvalidInput("The rows differ in shape, so they make no one array. Give one shape at a time.") from None
