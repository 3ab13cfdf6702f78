"""`check --against`: runs captured inputs through a model, and holds it against the answers that devices gave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from agent.bulk._pool import LocalPredictor
from agent.bulk._readers import arrays_in, match_inputs
from agent.errors import FieldmodelError, InvalidInput, ModelFailure
from agent.feedback.outputs import ScoredOutputs
from agent.feedback.paired import describe_paired, with_pair
from agent.feedback.truth import Labels, Mark, Truth
from agent.fleet.captures import CapturedRow, mark_of
from agent.fleet.export import IndexLine, index_of
from agent.shadow import measures
from agent.shadow.plans import make_plans
from model_contracts.model_toml import TRUTH
from model_contracts.predictions import summarise
from model_contracts.shadow import PairedTruth, ShadowConfig
from model_contracts.tensors import Signature, Tensor

if TYPE_CHECKING:
    from model_contracts.tensors import Array


class _Case(NamedTuple):
    signature: str
    inputs: dict[str, Array]
    truth: Truth | None
    # Of the device's answer. A capture has its outputs, and an export only its class.
    version: int
    mark: Mark
    outputs: dict[str, Array] | None = None
    answer: int | None = None


class Replay:
    def __init__(self, predictor: LocalPredictor) -> None:
        self._predictor = predictor
        self._signatures = {signature.name: signature for signature in predictor.build.signatures}
        self._outputs = ScoredOutputs(predictor.build)
        self._labels = {name: Labels(labels) for name, labels in self._outputs.labels.items()}
        self._plans = make_plans(ShadowConfig(), predictor.build, predictor.build)

    def of_captures(self, rows: Iterable[CapturedRow]) -> dict[str, Any]:
        def case(row: CapturedRow) -> _Case:
            signature = self._signature(row.about.signature).name
            old = mark_of(row.answer(self._outputs.scored.get(signature)), row.truth)
            return _Case(signature, row.inputs, row.truth, row.about.version, old, row.outputs)

        return self._run(map(case, rows))

    def of_export(self, path: Path) -> dict[str, Any]:
        return self._run(self._exported_cases(path))

    def _signature(self, name: str) -> Signature:
        """A release may rename its default one."""
        return self._signatures.get(name, self._predictor.build.signatures[0])

    def _exported_cases(self, path: Path) -> Iterator[_Case]:
        index = index_of(path)
        try:
            lines = [msgspec.json.decode(line, type=IndexLine) for line in index.read_bytes().splitlines()]
            signature = self._signature(lines[0].signature)
        except (FileNotFoundError, msgspec.DecodeError, IndexError):
            raise FieldmodelError(
                f"{path} is no capture, and {index.name}, in which `captures export` keeps the devices' answers, "
                "is missing or damaged. Export it again, or name the reports location."
            ) from None
        offered = {name: opener for name, opener in arrays_in(str(path)).items() if name != TRUTH}
        arrays = {}
        for name, source in match_inputs(offered, signature).items():
            if source.shape[:1] not in ((), (len(lines),)):
                raise FieldmodelError(f"{path} has other rows than {index.name} lists. Export it again.")
            with source.opened() as take:
                arrays[name] = take(len(lines))
        ranks = {spec.name: len(spec.shape) for spec in signature.inputs if spec.shape}
        for at, line in enumerate(lines):
            inputs = {name: array[at : at + 1] if array.ndim else array for name, array in arrays.items()}
            inputs |= {name: array[0] for name, array in inputs.items() if array.ndim - 1 == ranks.get(name)}
            yield _Case(
                signature.name, inputs, line.truth, line.version, Mark(line.correct, line.error), None, line.answer
            )

    def _run(self, cases: Iterable[_Case]) -> dict[str, Any]:
        versions: Counter[int] = Counter()
        agreement: Counter[bool | None] = Counter()
        refusals = []
        paired = PairedTruth()
        for case in cases:
            versions[case.version] += 1
            try:
                outputs = self._predictor.predict(case.signature, case.inputs)
            except (InvalidInput, ModelFailure) as error:
                refusals.append(str(error))
                outputs = {}
            scored = self._outputs.scored.get(case.signature)
            answer = summarise(scored, Tensor.from_array(outputs[scored.output])) if scored and outputs else None
            new = mark_of(answer, self._renumbered(case)) if outputs else Mark(is_right=False, error=None)
            paired = with_pair(paired, case.mark, new)
            if case.outputs is not None:
                agreement[self._agrees(case, case.outputs, outputs)] += 1
            elif case.answer is not None:
                agreement[answer is not None and answer.classes[:1] == (case.answer,)] += 1
        if len(refusals) == versions.total():
            raise FieldmodelError(f"The model takes none of the captured inputs. {refusals[0]}")
        compared = agreement[True] + agreement[False]
        return {
            "rows": versions.total(),
            "versions": sorted(versions),
            "refused": len(refusals),
            "refusal": refusals[0] if refusals else None,
            "agreement": round(agreement[True] / compared, 4) if compared else None,
            "truth": describe_paired(paired) if paired.size else None,
        }

    def _renumbered(self, case: _Case) -> Truth | None:
        """A label keeps its meaning where its class has moved."""
        labels = self._labels.get(case.signature)
        if case.truth is None or case.truth.label is None or labels is None or not labels.all:
            return case.truth
        number = labels.number_of(case.truth.label)
        return Truth(len(labels.all) if number is None else number, case.truth.label)

    def _agrees(self, case: _Case, old: dict[str, Array], new: dict[str, Array]) -> bool | None:
        """As in a shadow trial, on the outputs that both have."""
        plan = self._plans.get(case.signature)
        rules = [rule for rule in plan.rules if rule.terms.name in old] if plan else []
        if plan is None or not rules:
            return None
        tensors = [
            {name: Tensor.from_array(np.asarray(a)) for name, a in each.items()} for each in (case.inputs, old, new)
        ]
        # The captured outputs may be of any shape.
        with suppress(ValueError, KeyError, IndexError):
            comparison = measures.compare(msgspec.structs.replace(plan, rules=rules), *tensors)
            verdicts = {agrees for output in comparison.outputs.values() for agrees in output.agrees} - {None}
            return all(verdicts) if verdicts else None
        return False
