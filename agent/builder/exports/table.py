"""The table of exports for light engines, and the writing of one.

An export holds each signature as its usual program and, where that pays, a fallback. `agent.builder.operators` says
what the two are for. A failed export costs the model an engine, never the release: TensorFlow's is always there.
"""

import math
import shutil
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from agent.builder.checks.probes import ProbedNetwork
from agent.builder.exports import litert, onnx, stablehlo
from agent.builder.faults import is_device_fault, summary
from agent.builder.graph import graphdef
from agent.builder.graph.frozen import Frozen
from agent.builder.operators.conform import conform
from agent.builder.operators.lowering.tracing import lower
from agent.builder.operators.site import Unsupported
from agent.engines.layout import GUARDS_FILE, Guards, fallback_folder
from model_contracts.build import Findings
from model_contracts.engines import EXPORTS
from model_contracts.errors import ContractError
from model_contracts.tensors import STRING, Signature

# A fallback costs a second conversion and a second copy of the weights. Past these, a model gets one only if it masks
# NaN or can make some of its own.
_FALLBACK_VALUES = 250_000
_FALLBACK_OPERATIONS = 300
# Past this the second conversion takes minutes, and only a model that masks NaN gets one. A detector that suppresses
# each of 90 classes apart has over 4,000.
_MOST_FALLBACK_OPERATIONS = 3000


@dataclass(frozen=True)
class Exporter:
    # Converts each signature into the folder.
    write: Callable[[Iterable[Frozen], Path], None]
    # Why a signature cannot have this export, beyond the reasons that hold for all of them.
    obstacle: Callable[[Signature, Findings], str | None] = lambda signature, findings: None
    # Whether it is made in the build's own process. Any other is left pending, for a ConvertJob.
    in_build: bool = False
    # Whether loops, lists and compound operators are restated before its table is applied.
    lowered: bool = False


# By the keys of `model_contracts.engines.EXPORTS`. `operators.table` says which operators each may be given.
EXPORTERS = {
    "litert": Exporter(litert.write, in_build=True, lowered=True),
    "onnx": Exporter(onnx.write),
    "xla": Exporter(stablehlo.write, stablehlo.obstacle),
    "xla-fp16": Exporter(partial(stablehlo.write, fp16=True), stablehlo.obstacle),
}


def find_obstacle(export: str, model: ProbedNetwork) -> str | None:
    """Why the conversion need not even be tried."""
    title = EXPORTS[export].title
    for probed in model.signatures.values():
        signature = probed.signature
        if any(spec.dtype == STRING for spec in (*signature.inputs, *signature.outputs)):
            return f"The model takes or gives strings, which {title} does not handle."
        if any(spec.shape is None for spec in signature.inputs):
            return f"An input has no fixed number of axes, which {title} needs."
        if not probed.findings.repeatable:
            return f"The outputs are random, so {title} cannot be checked against TensorFlow."
        obstacle = EXPORTERS[export].obstacle(signature, probed.findings)
        if obstacle:
            return obstacle
    return None


def write_export(signatures: Iterable[Frozen], export: str, folder: Path) -> None:
    """Raises ContractError if the engine cannot be given these graphs."""
    guards: dict[str, Guards] = {}

    def programs() -> Iterator[Frozen]:
        for index, frozen in enumerate(signatures):
            if EXPORTERS[export].lowered:
                frozen = _lowered(frozen, export)
            usual, guards[frozen.signature.name] = _usual_program(frozen, export, folder / fallback_folder(index))
            yield usual

    _write(programs(), guards, export, folder)


def _lowered(frozen: Frozen, export: str) -> Frozen:
    try:
        return lower(frozen)
    except Unsupported as error:
        raise Unsupported(f"{EXPORTS[export].title} {error}.") from None


def _usual_program(frozen: Frozen, export: str, fallback: Path) -> tuple[Frozen, Guards]:
    """Writes the fallback on the way."""
    usual = conform(frozen, export)
    is_worth_it = usual.wants_fallback and _operations(frozen) <= _MOST_FALLBACK_OPERATIONS
    if not (usual.needs_fallback or is_worth_it or _is_small(frozen)):
        return usual.frozen, usual.guards
    try:
        careful = conform(frozen, export, in_fallback=True)
        if careful.frozen is frozen:
            # Nothing in the graph minds NaN, so one program does for every request.
            return careful.frozen, careful.guards
        _write([replace(careful.frozen, is_fallback=True)], {frozen.signature.name: careful.guards}, export, fallback)
    except ContractError:
        if usual.needs_fallback:
            raise
        traceback.print_exc()
        shutil.rmtree(fallback, ignore_errors=True)
        return usual.frozen, usual.guards
    usual = conform(frozen, export, has_fallback=True)
    return usual.frozen, usual.guards


def _is_small(frozen: Frozen) -> bool:
    values = sum(map(math.prod, frozen.constant_shapes()))
    return values <= _FALLBACK_VALUES and _operations(frozen) <= _FALLBACK_OPERATIONS


def _operations(frozen: Frozen) -> int:
    nodes = [node for node in graphdef.all_nodes(frozen.graph) if node.name not in frozen.weights]
    return sum(node.op not in ("Const", "Identity", "NoOp") for node in nodes)


def _write(programs: Iterable[Frozen], guards: dict[str, Guards], export: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    try:
        EXPORTERS[export].write(programs, folder)
    except Exception as error:
        if isinstance(error, ContractError) or is_device_fault(error):
            raise
        raise ContractError(f"Its converter refused the graph: {summary(error)[:300].rstrip('.')}.") from error
    (folder / GUARDS_FILE).write_bytes(msgspec.json.encode(guards))
