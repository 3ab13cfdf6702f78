"""The model.toml of a .tflite or an .onnx file. What the file itself says of pictures and labels is not repeated."""

import re
from pathlib import Path

from agent.builder.context import BuildContext, Report, Weights
from agent.builder.faults import listed
from agent.builder.folder import Folder
from agent.builder.ready import overrides
from agent.builder.ready.model import ReadyModel
from agent.builder.ready.pipeline import ReadySubject, format_of
from agent.builder.scaffold.completion import complete, describe_itself, find_samples
from agent.builder.scaffold.pixels import Scaling
from agent.builder.scaffold.template import Template, add_labels, render, write_scaffold
from agent.ipc.jobs import Stage
from model_contracts.config import Graph, ModelConfig
from model_contracts.errors import ContractError
from model_contracts.folder import own_ready_files
from model_contracts.model_toml import parse_config
from model_contracts.state import as_called

_RATE_NAME = re.compile(r"sr|sampl\w*_rate", re.IGNORECASE)
_USUAL_RATE = 16000


def scaffold_ready_file(path: Path, out: Path, work: Path, report: Report) -> None:
    report(Stage("read"))
    folder = Folder(path, work)
    # A file with more in its name is usually a variant, such as one in half precision.
    file, *others = sorted(own_ready_files(path), key=lambda name: (not name.endswith(".tflite"), len(name), name))
    template = Template()
    template.graph.set("file", file, f"the folder also has {listed(others)}" if others else None)
    context = BuildContext(ModelConfig("model", Graph(file=file)), work / "folder", Weights(), work, report)
    format_of(context).split(folder, file, context.weights)
    (work / "export").mkdir()
    model = format_of(context).join(context.weights, work / "export", file)
    _set_rate(template, model)
    context.config = parse_config(render("model", template).encode(), "model")
    context.config, _ = overrides.completed(model, context.config, folder)
    subject = ReadySubject(model, context, work / "export")
    describe_itself(template, as_called(subject.signatures[0]), by_order=True)
    try:
        complete(template, subject, folder, find_samples(folder), lambda _: Scaling(), context)
    except ContractError as error:
        template.problem = str(error)
    if not any(each.labels for each in context.config.outputs):
        add_labels(template, folder)
    write_scaffold(template, path, out)


def _set_rate(template: Template, model: ReadyModel) -> None:
    rates = [spec.name for spec in model.signatures[0].signature.inputs if _RATE_NAME.fullmatch(spec.name)]
    template.graph.set("constants", dict.fromkeys(rates, _USUAL_RATE), "a guess at the sound's sample rate")
