"""Chooses the model.toml for a TensorFlow model: the first proposal that proves sound, or else the best."""

import functools
from pathlib import Path

from agent.builder.context import Report
from agent.builder.folder import Folder
from agent.builder.scaffold.completion import ProvedTemplate, find_samples
from agent.builder.scaffold.project import Project
from agent.builder.scaffold.proof import prove
from agent.builder.scaffold.proposals import Proposals
from agent.builder.scaffold.template import Template, add_labels, model_name, write_scaffold
from agent.builder.scaffold.trials import TrialFailed, Trials
from agent.builder.sources.compat import libraries
from agent.ipc.jobs import Stage

_MOST_PROOFS = 8


def scaffold(path: Path, out: Path, work: Path, report: Report) -> None:
    report(Stage("read"))
    folder = Folder(path, work)
    # What this imports, every trial would otherwise import again.
    libraries.for_dialect("tf1", False)
    folder.mirror(work / "folder")
    template = _best(Project(model_name(path), folder, find_samples(folder), work / "folder", work, Trials(report)))
    add_labels(template, folder)
    write_scaffold(template, path, out)


def _best(project: Project) -> Template:
    trials = project.trials
    proposals = Proposals(project)
    built: list[ProvedTemplate] = []
    failed: list[Template] = []
    for template in proposals:
        if not template.problem:
            try:
                built.append(trials.run(functools.partial(prove, template, project), ProvedTemplate))
            except TrialFailed as failure:
                template.problem = str(failure)
        if template.problem:
            failed.append(template)
        if built and built[-1].is_sound:
            return built[-1].template
        if len(built) + len(failed) == _MOST_PROOFS or (built and trials.out_of_time):
            break
    if built:
        return max(built, key=lambda proved: proved.agrees).template
    if failed:
        return failed[0]
    raise proposals.refusal()
