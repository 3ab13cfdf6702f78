"""Writes a model.toml for a folder, by trying what its files suggest until something builds and answers.

`proposals` lists the ways to serve the folder. For a graph, `flow` and `nodes` find its ends. For source, `source` and
`calls` guess at entries and arguments, and `definitions` searches for the call whose variables were saved, which
`fitting` measures. `proof` builds each proposal as `check` would, and `pixels` asks the result how it scales pictures.
All that runs the team's code or a graph goes through `trials`.
"""

import functools
from pathlib import Path

from agent.builder.context import Report
from agent.builder.folder import Folder
from agent.builder.scaffold.proof import Proved, Samples, find_samples, prove
from agent.builder.scaffold.proposals import Proposals
from agent.builder.scaffold.template import Template, add_labels, render
from agent.builder.scaffold.trials import TrialFailed, Trials
from agent.builder.sources.compat import libraries
from agent.ipc.jobs import SCAFFOLD_FILE, Stage
from model_contracts.folder import default_name, open_zip

_MOST_PROOFS = 8


def scaffold(path: Path, out: Path, work: Path, report: Report) -> None:
    report(Stage("read"))
    folder = Folder(path, work)
    # What this imports, every trial would otherwise import again.
    libraries.for_dialect("tf1", False)
    template = _best(folder, find_samples(folder), work, Trials(report))
    add_labels(template, folder)
    (out / SCAFFOLD_FILE).write_text(render(default_name(_folder_name(path)), template), encoding="utf-8")


def _best(folder: Folder, samples: Samples, work: Path, trials: Trials) -> Template:
    proposals = Proposals(folder, work, samples.arrays, trials)
    built: list[Proved] = []
    failed: list[Template] = []
    for template in proposals:
        try:
            built.append(trials.run(functools.partial(prove, template, folder, samples, work), Proved))
        except TrialFailed as failure:
            template.problem = str(failure)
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


def _folder_name(path: Path) -> str:
    if path.is_dir():
        return path.resolve().name
    with open_zip(path) as (_, top, _members):
        return top or path.stem
