"""All that `fieldmodel publish` and `agent.training.publish` do, from their options to the lines that they print.

    check the options -> open the store -> pack and prove -> compare with the stable release -> upload and sign

Whatever can be refused without a build is refused first. Nothing in the store changes before the last step.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from agent.errors import FieldmodelError, UsageError
from agent.install import runtimes
from agent.publisher import checking, publishing, quality
from agent.publisher.checking import CheckedModel
from agent.publisher.duplicates import Draft
from agent.publisher.notes import make_notes
from agent.publisher.publishing import Published, PublishOptions
from agent.publisher.quality import QualityVerdict
from agent.publisher.repository import Repository
from model_contracts.channel import DEFAULT_CHANNEL
from model_contracts.config import NAME, NAME_RULE
from model_contracts.drift import MIN_REFERENCE_ROWS
from model_contracts.engines import EXPORTS, PREBUILDABLE
from model_contracts.folder import read_config
from model_contracts.notes import ReleaseNotes, Score
from model_contracts.release import Manifest, override_shadow
from model_contracts.text import size

Outcome = Literal["published", "already_there", "not_better"]


class PublishRefused(FieldmodelError):
    """The model works, but there is a reason not to ship it. The message names the option that overrides this."""


@dataclass(frozen=True, kw_only=True)
class PublishRequest:
    """Each field is a flag of the command, and a keyword in Python. docs/commands.md describes them."""

    no_check: bool = False
    breaking: bool = False
    prebuild: bool = False
    prebuild_for: Sequence[str] = ()
    reference: Path | None = None
    channel: str = DEFAULT_CHANNEL
    percent: float | None = None
    shadow: bool | None = None
    note: str | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    run_id: object = None
    git_commit: str | None = None
    if_better: bool = False
    allow_worse: bool = False
    allow_older: bool = False
    again: bool = False

    def __post_init__(self) -> None:
        if not NAME.fullmatch(self.channel):
            raise UsageError(f"A channel's name must be {NAME_RULE}.")
        if self.percent is not None and not 0 <= self.percent <= 100:
            raise UsageError("--percent must be from 0 to 100.")
        for export in self.exports:
            if export not in PREBUILDABLE:
                raise UsageError(f"--prebuild-for must be one of {', '.join(PREBUILDABLE)}, not {export!r}.")
        building = {"--prebuild": self.exports, "--reference": self.reference, "--if-better": self.if_better}
        for flag, is_given in building.items():
            if is_given and self.no_check:
                raise UsageError(f"{flag} has to build the model, and --no-check forbids that. Drop one of them.")
        if self.if_better and self.allow_worse:
            raise UsageError("--if-better and --allow-worse contradict each other. Drop one of them.")

    @property
    def exports(self) -> list[str]:
        named = [self.prebuild_for] if isinstance(self.prebuild_for, str) else self.prebuild_for
        return list(dict.fromkeys(["litert", *named] if self.prebuild else named))


@dataclass(frozen=True)
class PublishResult:
    name: str
    channel: str
    outcome: Outcome
    # The version that holds this model, and its manifest's hash. None if it was not better.
    version: int | None
    release: str | None
    # The checkpoint that was taken.
    weights: str | None
    # On the same samples, if any have truth.
    score: Score | None
    stable_score: Score | None
    warnings: tuple[str, ...]
    details: Published | None = field(repr=False)

    @property
    def published(self) -> bool:
        """Whether a new version was made."""
        return self.outcome == "published"


def publish(
    folder: Path,
    repository: Repository,
    request: PublishRequest,
    *,
    say: Callable[[str], None],
    on_stage: Callable[[str], None] = lambda _: None,
    source: Path | None = None,
) -> PublishResult:
    """`say` is given each line for the user, also before a refusal. `source` is where to ask git, if not `folder`."""
    runtimes.require_builder_for(folder, "`fieldmodel publish` of this model")
    notes = make_notes(source or folder, request.note, request.metrics, request.run_id, request.git_commit)
    publishing.preflight(repository, request.channel, read_config(folder).name)
    with tempfile.TemporaryDirectory(prefix="fieldmodel-") as work:
        model = checking.pack(
            folder,
            Path(work),
            check=not request.no_check,
            on_stage=on_stage,
            prebuild=request.exports,
            reference=request.reference,
        )
        return _Publication(model, repository, request, Path(work), say, on_stage).run(notes)


@dataclass
class _Publication:
    model: CheckedModel
    repository: Repository
    request: PublishRequest
    work: Path
    say: Callable[[str], None]
    on_stage: Callable[[str], None]
    verdict: QualityVerdict = field(default_factory=QualityVerdict)
    warnings: list[str] = field(default_factory=list)

    def run(self, notes: ReleaseNotes) -> PublishResult:
        request = self.request
        model = self.model
        contents = override_shadow(model.contents, request.shadow)
        options = PublishOptions(request.channel, request.percent, request.breaking, reuse=not request.again)
        self.warnings += model.proved.build.warnings if model.proved else ()
        self._check_checkpoint()

        catalog = self.repository.read()
        stable = publishing.stable_manifest(catalog, contents.config.name, request.channel)
        publishing.refuse_breaking_change(stable, catalog, contents, model.blobs, options)
        draft = Draft(contents, model.blobs, model.prebuilt)
        if not request.again and (withdrawn := draft.withdrawn_as(catalog, request.channel)):
            reason = f"This is version {withdrawn.version} again, which was withdrawn from channel {request.channel}."
            return self._refuse(reason, "--again")
        twin = draft.twin(catalog, request.channel, stable, breaking=request.breaking)
        is_stable_already = twin is not None and twin == stable
        if is_stable_already and request.if_better:
            return self._not_better(f"It is the same as version {stable.version if stable else 0}.")
        if model.proved and not is_stable_already:
            self.verdict = quality.judge(model, catalog, stable, self.work, self.on_stage)
            if result := self._act_on_verdict(stable):
                return result

        self.on_stage("uploading")
        notes = msgspec.structs.replace(notes, score=self.verdict.score)
        done = publishing.publish(self.repository, contents, model.blobs, self.work, options, model.prebuilt, notes)
        self.warnings += _warnings_about(done, notes)
        if stable and stable.contents.profile and model.proved and not done.manifest.contents.profile:
            self.warnings.append(
                f"Version {stable.version} has a reference for drift, and this has none, so devices cannot judge it. "
                f"That needs {MIN_REFERENCE_ROWS} real samples, or --reference."
            )
        return self._result("published" if done.is_new else "already_there", done)

    def _check_checkpoint(self) -> None:
        choice = self.model.left_out.checkpoint
        if choice is None:
            return
        for name in choice.unfinished:
            self.say(f"Skipped {name}, which is incomplete. It may still be being written.")
        self.say(f"Took the weights {choice.taken}{f', the latest of {choice.among}' if choice.among else ''}.")
        if choice.newer and not self.request.allow_older:
            raise PublishRefused(
                f"model.toml names {choice.taken}, but the folder has the newer {choice.newer}. Nothing was published. "
                'To take the newest each time, set weights = "latest" under [graph]. '
                "If the older one is meant, add --allow-older."
            )

    def _act_on_verdict(self, stable: Manifest | None) -> PublishResult | None:
        """None if the publish is to go on."""
        verdict = self.verdict
        request = self.request
        if verdict.score:
            self.say(_scores(verdict.score, verdict, stable))
        if verdict.objections and not request.allow_worse:
            return self._refuse(" ".join(verdict.objections), "--allow-worse")
        self.warnings += verdict.objections
        problem = None
        if verdict.not_compared:
            missed = f"be compared with version {stable.version}" if stable else "be scored"
            problem = f"The model could not {missed}. {verdict.not_compared}"
        if not request.if_better:
            self.warnings += [problem] if problem else []
            return None
        if problem or not verdict.score:
            problem = problem or "Save an array 'truth' with the samples that model.toml names under [acceptance]."
            raise FieldmodelError(f"--if-better has no scores to go by, so nothing was published. {problem}")
        if stable and not verdict.is_better:
            return self._not_better(f"It is no better than version {stable.version}.")
        return None

    def _refuse(self, reason: str, override: str) -> PublishResult:
        if self.request.if_better:
            return self._not_better(reason)
        raise PublishRefused(f"{reason} Nothing was published. To publish it all the same, add {override}.")

    def _not_better(self, reason: str) -> PublishResult:
        self.say(f"{reason} Nothing was published.")
        return self._result("not_better", None)

    def _result(self, outcome: Outcome, done: Published | None) -> PublishResult:
        config = self.model.contents.config
        choice = self.model.left_out.checkpoint
        if done:
            for line in _lines_about(done, self.model, self.request):
                self.say(line)
        return PublishResult(
            name=config.name,
            channel=self.request.channel,
            outcome=outcome,
            version=done.manifest.version if done else None,
            release=done.id if done else None,
            weights=choice.taken if choice else config.graph.weights or config.graph.file,
            score=self.verdict.score,
            stable_score=self.verdict.stable_score,
            warnings=tuple(self.warnings),
            details=done,
        )


def _scores(score: Score, verdict: QualityVerdict, stable: Manifest | None) -> str:
    stable_score = verdict.stable_score
    whose = "the stable release's " if verdict.borrowed_samples else ""
    measure = "Mean error" if score.measure == "error" else score.measure.capitalize()
    other = f", against {stable_score.figure} for stable version {stable.version}" if stable and stable_score else ""
    return f"{measure} on {whose}{score.samples} samples: {score.figure}{other}."


def _warnings_about(done: Published, notes: ReleaseNotes) -> Iterator[str]:
    yield from done.warnings
    if done.dropped_exports:
        yield (
            f"Version {done.previous} was prebuilt for {', '.join(done.dropped_exports)}, and this is not. "
            "Slim devices that rely on that will reject it. See --prebuild."
        )
    kept = done.manifest.notes or ReleaseNotes()
    given = (notes.note, notes.metrics, notes.run_id)
    if any(given) and given != (kept.note, kept.metrics, kept.run_id):
        yield f"Version {done.manifest.version} keeps its own note, metrics and run id. For a new version, add --again."


def _lines_about(done: Published, model: CheckedModel, request: PublishRequest) -> Iterator[str]:
    manifest = done.manifest
    channel = request.channel
    if not done.is_new:
        role = "stable" if done.percent is None else f"the candidate for {done.percent:g}% of devices"
        yield f"This is already in the store, as {manifest.name} version {manifest.version}. No new version was made."
        yield f"It is {role} on channel {channel}."
        return
    share = "" if request.percent is None else f", for {request.percent:g}% of devices"
    yield f"Published {manifest.name} version {manifest.version} on channel {channel}{share}."
    if shadow := manifest.contents.config.shadow:
        yield f"Each device will first try it in shadow, on at least {shadow.min_count} requests."
    if model.proved:
        yield f"Proved on {model.proved.engine}. {model.proved.note or ''}".strip()
        if profile := manifest.contents.profile:
            yield f"Devices will judge drift against a reference of {profile.rows:,} rows."
    else:
        yield "Not checked: each device will judge it."

    def downloads(whole: int, update: int | None) -> str:
        delta = "" if update is None else f"; one on version {done.previous}, {size(update)}"
        return f"new device downloads {size(whole)}{delta}."

    yield f"A {downloads(done.full_size, done.update_size)}"
    for export, (whole, update) in done.prebuilt_sizes.items():
        yield f"Prebuilt for {EXPORTS[export].title}: a {downloads(whole, update)}"
