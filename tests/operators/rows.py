"""Holds the rows of an engine's table against TensorFlow, each on every family of values."""

from dataclasses import dataclass, field

import numpy as np

from agent.builder.exports.table import EXPORTERS
from agent.builder.operators.lowering.table import LOWERINGS
from agent.builder.operators.table import TABLES
from model_contracts.acceptance import magnitude
from model_contracts.errors import ContractError
from tests.operators import values
from tests.operators.examples import CANCELLING, EXAMPLES, KINDS, kinds_of
from tests.operators.trial import Reference, difference, is_excused

# Each value is held to its own size. Other operators add values up, and are held to the largest.
_ELEMENTWISE = ("Softplus", "Log1p", "Expm1", "Exp", "Sigmoid", "Tanh", "Rsqrt", "Sqrt", "Pow", "RealDiv")
SUMMED = 2e-6
# A few roundings of 1, for the examples that take 1 from a number close to it.
CANCELLED = 3e-7
# Where TensorFlow's own answer is a matter of rounding, or of whether its optimiser has run.
UNSETTLED = {
    "Pow/inverse-root": ("-infinity", "broken"),
    "Pow/root": ("-infinity", "broken"),
    "+argmax-of-softmax": ("1e-9",),
    "+argmax-of-sigmoid": ("10", "1e-9"),
    "+log-of-softmax": ("300", "1e5", "1e10", "-infinity"),
}


@dataclass
class Verdict:
    # Why the engine is not given the graph.
    refusal: str | None = None
    differences: list = field(default_factory=list)
    # The families of requests that it would not vouch for.
    turned_down: list = field(default_factory=list)
    operators: list = field(default_factory=list)


def specs_of(kinds, engine):
    specs = {kind: (KINDS[kind][0].name, KINDS[kind][1]) for kind in kinds}
    # StableHLO is made for fixed sizes.
    return {kind: (dtype, (2, 4, 6, 2)) for kind, (dtype, _) in specs.items()} if engine == "xla" else specs


def try_example(name, engine):
    specs = specs_of(kinds_of(EXAMPLES[name]), engine)
    try:
        reference = Reference(EXAMPLES[name], specs)
    except ValueError:
        assert engine == "xla"
        return Verdict("It needs free sizes.")

    def allowed(_, expected):
        shared = 0 if name in _ELEMENTWISE else SUMMED * magnitude(expected)
        return (
            1e-4 * np.nan_to_num(np.abs(expected.astype(float)), posinf=0)
            + shared
            + (CANCELLED if name in CANCELLING else 1e-37)
        )

    requests = values.requests(specs, np.random.default_rng(0))
    cases = [(family, request, reference.answer(request)) for family, request in requests]
    sound = (request for _, request, want in cases if want and all(array.size for array in want.values()))
    if (sample := next(sound, None)) is None:
        assert engine == "xla"
        return Verdict("It needs free sizes.")
    verdict = Verdict(operators=reference.operators)
    try:
        with reference.served(engine, sample) as ask:
            for family, request, want in cases:
                got = ask(request)
                if want and is_excused(got, want):
                    verdict.turned_down.append(family)
                elif family not in UNSETTLED.get(name, ()) and (problem := difference(got, want, allowed)):
                    verdict.differences.append(f"{family}: {problem}")
    except ContractError as error:
        return Verdict(str(error))
    return verdict


def check_examples(engine, names):
    verdicts = {name: try_example(name, engine) for name in names}
    wrong = [f"{name}: {'; '.join(each.differences[:3])}" for name, each in verdicts.items() if each.differences]
    assert not wrong, "\n".join(wrong)
    return verdicts


def check_table(engine):
    """Every example is right or kept from the engine, and every row has one that the engine was given."""
    verdicts = check_examples(engine, EXAMPLES)
    tried = {operator for verdict in verdicts.values() for operator in verdict.operators}
    # The two differ only in whether the body reads variables, and a frozen one does not.
    tried |= {"While"} if "StatelessWhile" in tried else set()
    listed = {operator for operator, row in TABLES[engine].items() if not row.refusal}
    if EXPORTERS[engine].lowered:
        # That one is what writing to a list becomes.
        listed = (listed | LOWERINGS.keys()) - {"XlaDynamicUpdateSlice"}
    untried = listed - tried
    assert not untried, f"No example that {engine} takes has {sorted(untried)}."
    print(f"{len(tried)} rows hold.")
