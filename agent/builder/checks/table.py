"""The table of checks, and `check_model`, which takes a probed model through them.

A check is a function `(model, context) -> None`. It raises ContractError to refuse the release, adds a warning to the
context, or records on the model what it has found.
"""

from collections.abc import Callable

from agent.builder.checks import acceptance, labels, outputs, rounding
from agent.builder.checks.probes import ProbedNetwork
from agent.builder.context import BuildContext

Check = Callable[[ProbedNetwork, BuildContext], None]

# In the order in which they run. Each may rely on what an earlier one has recorded.
CHECKS: tuple[Check, ...] = (
    rounding.measure_rounding,
    acceptance.require_agreement,
    acceptance.require_accuracy,
    outputs.declare_outputs,
    labels.read_labels,
)


def check_model(model: ProbedNetwork, context: BuildContext) -> ProbedNetwork:
    for check in CHECKS:
        check(model, context)
    return model
