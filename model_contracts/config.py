"""model.toml in the form that a release carries. A new field needs a default (see `release.FEATURES`)."""

import re
from typing import Annotated, Any, Literal

import msgspec

from model_contracts.shadow import ShadowConfig
from model_contracts.tensors import ImageSpec, State
from model_contracts.views import View

Dialect = Literal["tf1", "tf2", "keras2", "keras3"]
KerasBackend = Literal["tensorflow", "theano"]

# Names of models and channels go into paths and URLs.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
NAME_RULE = "up to 100 letters, digits, '_', '-' and '.', starting with a letter or digit"
Name = Annotated[str, msgspec.Meta(pattern=rf"\A{NAME.pattern}\Z", description=NAME_RULE)]


class Graph(msgspec.Struct, frozen=True, omit_defaults=True):
    entry: str | None = None
    dialect: Dialect | None = None
    arguments: dict[str, Any] = {}
    init: dict[str, Any] = {}
    scope: str | None = None
    weights: str | None = None
    averages: bool = False
    rename: dict[str, str] = {}
    file: str | None = None
    constants: dict[str, Any] = {}
    random: bool = False
    include: tuple[str, ...] = ()
    keras_version: str | None = None
    tensorflow_version: str | None = None
    keras_backend: KerasBackend | None = None
    python_version: str | None = None
    arg_scope: str | None = None
    arg_scope_arguments: dict[str, Any] = {}


class Input(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    node: str | None = None
    image: ImageSpec | None = None
    columns: tuple[str, ...] = ()
    sample_rate: int | None = None


class Output(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    node: str | None = None
    labels: str | None = None


class Acceptance(msgspec.Struct, frozen=True, omit_defaults=True):
    samples: str | None = None
    tolerance: float | None = None
    min_accuracy: float | None = None
    max_slowdown: float | None = None
    fp16_tolerance: float | None = None


class ModelConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    graph: Graph = msgspec.field(default_factory=Graph)
    inputs: tuple[Input, ...] = ()
    outputs: tuple[Output, ...] = ()
    acceptance: Acceptance = msgspec.field(default_factory=Acceptance)
    signatures: tuple[View, ...] = ()
    shadow: ShadowConfig | None = None
    state: tuple[State, ...] = ()
