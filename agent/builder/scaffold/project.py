"""The folder that is being scaffolded, as every step of the search sees it."""

from dataclasses import dataclass
from pathlib import Path

from agent.builder.folder import Folder
from agent.builder.scaffold.completion import FolderSamples
from agent.builder.scaffold.trials import Trials


@dataclass
class Project:
    # The model's. Source may import its own folder by this name.
    name: str
    folder: Folder
    samples: FolderSamples
    # A mirror of the folder, in which trials may write.
    root: Path
    work: Path
    trials: Trials
