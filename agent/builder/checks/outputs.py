"""Works out what an output's type and shape leave open, and writes it into the signature.

Three class numbers and three scores can have the same type and shape, and one detection looks like one row. Whoever
reads an answer must not guess from it, or the meaning would change from one request to the next. So it is settled
here, once, mostly by the kind of operator that the output comes from.
"""

import re

import numpy as np
from msgspec.structs import replace

from agent.builder.checks.labels import label_file
from agent.builder.checks.probes import ProbedNetwork, ProbedSignature
from agent.builder.checks.subject import Provenance
from agent.builder.context import BuildContext
from model_contracts.labels import LabelFile
from model_contracts.tensors import FREE, STRING, Holds, TensorSpec
from model_contracts.views import RANKINGS

_NAMES_CLASSES = re.compile("class|label|categor", re.IGNORECASE)


def declare_outputs(model: ProbedNetwork, context: BuildContext) -> None:
    """Sets `holds` and `is_list` in the model's signatures."""
    config = context.config
    files = {output.name: label_file(output, context) for output in config.outputs if output.labels}
    ranks = any(result.kind in RANKINGS for view in config.signatures for result in view.results)
    for name, probed in model.signatures.items():
        outputs = []
        for spec in probed.signature.outputs:
            source = model.subject.provenance(name, spec.name)
            if probed is model.default and spec.name in files:
                spec = replace(spec, holds=_holds(spec, source, probed, files[spec.name]))
            elif ranks and source.is_chosen:
                spec = replace(spec, holds="classes")
            may_be_list = not probed.has_rows and (spec.shape is None or spec.shape[:1] == (FREE,))
            if may_be_list and source.is_selection:
                spec = replace(spec, is_list=True)
            outputs.append(spec)
        probed.signature = replace(probed.signature, outputs=tuple(outputs))


def _holds(spec: TensorSpec, source: Provenance, probed: ProbedSignature, file: LabelFile) -> Holds:
    if spec.dtype == STRING:
        return "scores"
    if source.is_chosen:
        return "classes"
    answers = [probed.answers[spec.name], *(outputs[spec.name] for _, outputs in probed.others.values())]
    values = np.concatenate([answer.reshape(-1) for answer in answers])
    # How many scores the file could be for.
    widths = {len(file.lines)}
    if file.may_be_numbered:
        widths |= {max(file.numbers), max(file.numbers) + 1}
    declares_width = bool(spec.shape) and (spec.shape or ())[-1] in widths
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
        are_whole = bool((values == values.round()).all())
        are_numbers = values.max(initial=0) > 1 or _NAMES_CLASSES.search(spec.name)
        return "classes" if are_whole and are_numbers and not declares_width else "scores"
    row_axes = 1 if probed.has_rows else 0
    if not all(answer.ndim > row_axes and answer.shape[-1] in widths for answer in answers):
        return "classes"
    # Whole numbers are scores only as a yes or no for each class, or quantized to a byte.
    are_marks = spec.dtype == "bool" or source.is_marks
    is_byte = values.itemsize == 1 and answers[0].ndim <= 2
    is_quantized = is_byte and (max(widths) > np.iinfo(np.int8).max or values.max(initial=0) >= max(widths))
    return "scores" if is_quantized or (are_marks and declares_width) else "classes"
