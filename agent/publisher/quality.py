"""Compares a release with the channel's stable one on the same samples, and finds what speaks against shipping it.

The samples are the release's own if they have truth, and otherwise the stable release's. A release carries its answers
to its own samples, so while the samples stay the same nothing is built. Otherwise one model is built with the other's
samples in the place of its own, by a confined builder like any other.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from agent.errors import FieldmodelError, ReleaseFault
from agent.host.threads import run_apart
from agent.install import installer, runtimes
from agent.install.building import BuildLimits, open_build
from agent.media.images import arranged, as_pictures, normalised
from agent.publisher import scoring
from agent.publisher.catalog import Catalog
from agent.publisher.checking import CheckedModel
from agent.publisher.compatibility import changes_between, fetch_label_files, read_label_files
from agent.publisher.scoring import ScoredSamples
from agent.store import blobs
from agent.store.backend import Missing
from agent.store.transfer import CutShort, Damaged
from model_contracts.build import CASES_FOLDER, Build, load_arrays, read_tensor
from model_contracts.config import Acceptance
from model_contracts.errors import ContractError
from model_contracts.notes import Score
from model_contracts.release import READY_FILES, Blob, Contents, Manifest, Samples, StoredTensor, digest
from model_contracts.state import as_called
from model_contracts.tensors import FREE, Tensor, TensorSpec

# With a wider tolerance, the answers in a release may be another model's, such as the float one of a quantised file.
_CLOSE_TOLERANCE = 1e-3


class Incomparable(FieldmodelError):
    """The two releases cannot be scored on the same samples. Its text is a sentence that says why."""


@dataclass
class QualityVerdict:
    score: Score | None = None
    stable_score: Score | None = None
    is_better: bool = False
    # The release has no truth, so the samples were the stable release's.
    borrowed_samples: bool = False
    # Why it should not ship, as sentences.
    objections: list[str] = field(default_factory=list)
    # Why there is a stable release and samples with truth, and yet no `stable_score`.
    not_compared: str | None = None


def judge(
    model: CheckedModel, catalog: Catalog, stable: Manifest | None, work: Path, on_stage: Callable[[str], None]
) -> QualityVerdict:
    verdict = QualityVerdict()
    if model.left_out.gives_one_answer:
        verdict.objections.append(
            "The model gives one answer whatever its input. Check that its weights are trained, and are the right ones."
        )
    comparison = _Comparison(model, catalog, stable, work, on_stage)
    try:
        new = comparison.score_new()
        if new is None:
            return verdict
        verdict.score = new.score
        verdict.borrowed_samples = not _has_truth(model.contents)
        if not verdict.objections and (evidence := scoring.why_at_chance(new)):
            verdict.objections.append(
                f"The model is no better than chance on {len(new.rows)} samples: {evidence}. "
                "Check that it is trained, and that the samples' inputs and truth are in the form that it learned."
            )
        if stable is None:
            return verdict
        old = comparison.score_stable(stable)
        if old.measure != new.measure or len(old.rows) != len(new.rows):
            raise Incomparable(f"One is measured by {old.measure}, and the other by {new.measure}.")
    except Incomparable as reason:
        verdict.not_compared = str(reason)
        return verdict
    verdict.stable_score = old.score
    verdict.is_better = scoring.is_better(new, old)
    if not verdict.objections and scoring.is_worse(new, old):
        verdict.objections.append(
            f"The model is worse than version {stable.version}, beyond chance: its {new.measure} on {len(new.rows)} "
            f"samples is {new.score.figure}, against {old.score.figure}."
        )
    return verdict


class _Comparison:
    def __init__(
        self,
        model: CheckedModel,
        catalog: Catalog,
        stable: Manifest | None,
        work: Path,
        on_stage: Callable[[str], None],
    ) -> None:
        assert model.proved is not None
        self._model = model
        self._build = model.proved.build
        self._catalog = catalog
        self._stable = stable
        self._work = work
        self._on_stage = on_stage
        self._spec = _first_output(self._build)
        # The stable release's blobs go beside the new one's, so those that they share are not downloaded.
        self._blobs = model.blobs
        # The release whose samples are used.
        self._examiner = model.contents
        if not _has_truth(model.contents) and stable and _has_truth(stable.contents):
            self._examiner = stable.contents

    def score_new(self) -> ScoredSamples | None:
        if not _has_truth(self._examiner):
            return None
        if self._stable and self._examiner is self._stable.contents:
            self._require_same_classes(self._stable)
            self._fetch(self._stable, (tensor.blob for tensor in self._examiner.samples[0].tensors()))
        if self._has_the_samples(self._model.contents):
            return self._scored(_answer_in(self._model.build, self._build), self._spec)
        self._on_stage("running the model on the stable release's samples")
        return self._score_by_building(self._model.contents)

    def score_stable(self, stable: Manifest) -> ScoredSamples:
        self._require_same_classes(stable)
        if recorded := self._recorded_answer(stable.contents):
            self._fetch(stable, [recorded.blob])
            return self._scored(read_tensor(self._blobs, recorded).to_array(), self._spec)
        self._on_stage(f"running version {stable.version} on the samples")
        self._fetch(stable, replace(stable.contents, samples=()).blobs())
        return self._score_by_building(stable.contents)

    def _has_the_samples(self, contents: Contents) -> bool:
        return bool(contents.samples) and set(contents.samples[0].inputs) == set(self._examiner.samples[0].inputs)

    def _recorded_answer(self, contents: Contents) -> StoredTensor | None:
        if not self._has_the_samples(contents) or (contents.config.acceptance.tolerance or 0) > _CLOSE_TOLERANCE:
            return None
        return next((each for each in contents.samples[0].outputs if each.name == self._spec.name), None)

    def _require_same_classes(self, stable: Manifest) -> None:
        contents = self._model.contents
        only_labels = replace(stable.contents, signatures=contents.signatures)
        labels = read_label_files(contents, self._blobs)
        old_labels = fetch_label_files(self._catalog, stable)
        if labels and changes_between(only_labels, old_labels, contents, labels):
            raise Incomparable("Their class numbers have different labels.")

    def _fetch(self, stable: Manifest, needed: Iterable[Blob]) -> None:
        try:
            blobs.obtain(self._catalog.downloader, stable, needed, self._blobs, self._work)
        except CutShort:
            raise
        except (Missing, Damaged):
            # Publishing again is how a damaged store is mended, so damage must not stop it.
            raise Incomparable("Some of its files in the store are missing or damaged.") from None

    def _score_by_building(self, contents: Contents) -> ScoredSamples:
        if not runtimes.can_build() and READY_FILES not in contents.requires:
            raise Incomparable("Running it needs TensorFlow, and this is a slim install.")
        # Its declared signatures may not suit these samples, and its promise of accuracy was for others.
        config = replace(contents.config, acceptance=Acceptance(), signatures=())
        trial = replace(contents, config=config, samples=(self._samples_for(contents),))
        work = self._work / "compare" / ("new" if contents is self._model.contents else "stable")
        work.mkdir(parents=True)
        try:
            folder = run_apart(installer.build(trial, self._blobs, work, (), BuildLimits(), lambda _: None))
        except ReleaseFault as fault:
            raise Incomparable(f"One cannot be run on the other's samples. {fault}") from None
        build = open_build(folder)
        return self._scored(_answer_in(folder, build), _first_output(build))

    def _samples_for(self, contents: Contents) -> Samples:
        """The same inputs, under the names and in the pixel range that this model takes."""
        given = self._examiner.samples[0]
        theirs = _inputs(self._examiner)
        ours = _inputs(contents)
        inputs = []
        for tensor in given.inputs:
            name = next(iter(ours)) if len(ours) == len(given.inputs) == 1 else tensor.name
            source = theirs.get(tensor.name)
            target = ours.get(name)
            if source and target and source.image and target.image and _pixel_form(source) != _pixel_form(target):
                tensor = self._put(_rescaled(read_tensor(self._blobs, tensor).to_array(), source, target))
            inputs.append(replace(tensor, name=name))
        return Samples(given.signature, tuple(inputs))

    def _put(self, array: np.ndarray) -> StoredTensor:
        tensor = Tensor.from_array(array)
        blob = Blob(digest(tensor.data), len(tensor.data))
        (self._blobs / blob.sha256).write_bytes(tensor.data)
        return StoredTensor("", tensor.dtype, tensor.shape, blob)

    def _scored(self, answer: np.ndarray, spec: TensorSpec) -> ScoredSamples:
        stored = self._examiner.samples[0].truth
        assert stored is not None
        truth = read_tensor(self._blobs, stored).to_array()
        if self._build.of_graph().signatures[0].state:
            # A short sequence was run more than once.
            answer = answer[: len(truth)]
        try:
            return scoring.score(answer, truth, spec)
        except ContractError as error:
            raise Incomparable(str(error)) from None


def _has_truth(contents: Contents) -> bool:
    return bool(contents.samples) and contents.samples[0].truth is not None


def _first_output(build: Build) -> TensorSpec:
    return as_called(build.of_graph().signatures[0]).outputs[0]


def _answer_in(folder: Path, build: Build) -> np.ndarray:
    """A build's first case has the answers that the team gave, and its second the model's own."""
    return load_arrays(folder / CASES_FOLDER, build.cases[1].samples.outputs)[_first_output(build).name]


def _inputs(contents: Contents) -> dict[str, TensorSpec]:
    """The graph's own, as its samples show them. The signatures are as callers see them, and may hide them."""
    images = {each.name: each.image for each in contents.config.inputs}
    return {
        each.name: TensorSpec(each.name, each.dtype, each.shape and (FREE, *each.shape[1:]), images.get(each.name))
        for samples in contents.samples[:1]
        for each in samples.inputs
    }


def _pixel_form(spec: TensorSpec) -> tuple[object, ...]:
    assert spec.image is not None
    return spec.dtype, spec.image.range, spec.image.mean, spec.image.std, spec.image.order


def _rescaled(values: np.ndarray, source: TensorSpec, target: TensorSpec) -> np.ndarray:
    """Back to pixels, and from those to what the other model takes."""
    assert source.image is not None
    pictures = as_pictures(values, source).astype(np.float32)
    channels = pictures.shape[-1]
    black, white = (normalised(np.full(channels, level), source).astype(np.float32) for level in (0, 255))
    pixels = (pictures - black) * 255 / (white - black)
    if source.image.order == "bgr" and channels >= 3:
        pixels = pixels[..., [2, 1, 0, *range(3, channels)]]
    return arranged(normalised(pixels, target), target)
