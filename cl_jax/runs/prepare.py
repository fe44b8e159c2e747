"""Everything before training: read the data, fill in the settings, and refuse bad input while nothing has changed."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cl_jax.backbones.backbone import Backbone
from cl_jax.backbones.encoder import Encoder
from cl_jax.core.composition import Method
from cl_jax.core.stages import Stage
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import Curriculum, make_curriculum
from cl_jax.data.tasks.splits import task_count
from cl_jax.data.tasks.streams import streamed
from cl_jax.engine.devices import Devices
from cl_jax.engine.feed import Feed
from cl_jax.engine.job import Job
from cl_jax.errors import InputError
from cl_jax.files import cache_folder
from cl_jax.models.probe import Probe
from cl_jax.runs.backbone import backbone_of, check_filters, with_default_head
from cl_jax.runs.build import build_job, check_job, trained_shapes
from cl_jax.runs.custom import Custom
from cl_jax.runs.folder import RunFolder, default_path
from cl_jax.runs.kept import recognised, with_kept_sources
from cl_jax.runs.sources import benchmark_corpus, own_corpus
from cl_jax.runs.spreading import check_spreading
from cl_jax.runs.staging import finish_commit
from cl_jax.runs.understood import describe_data
from cl_jax.settings.general import MAX_TASKS
from cl_jax.settings.request import Choices, Request
from cl_jax.settings.resolve import candidates, check_candidate, data_settings, method_choices
from cl_jax.settings.setting import Settings
from cl_jax.storage.checkpoints import Checkpoints
from cl_jax.storage.stored_arrays import BODY, overlay
from cl_jax.training.building import build_method


@dataclasses.dataclass(frozen=True)
class Study:
    """Methods, their candidate settings, and seeds, on one corpus."""

    request: Request
    custom: Custom
    folder: RunFolder
    common: Settings
    choices: dict[str, Choices]
    corpus: Corpus
    curricula: dict[int, Curriculum]
    devices: Devices
    feed: Feed
    measured: dict[str, list[float]]  # of the user's own model and optimiser
    backbone: Backbone | None

    def job(self, method: Method, settings: Settings, seed: int) -> Job:
        curriculum, spec = self.curricula[seed], self.corpus.spec
        return build_job(method, settings, self.custom, seed, curriculum, self.feed, spec, self.devices)

    def describe(self) -> str:
        seed = self.common["seeds"][0]
        methods = (build_method(name, candidates(own)[0], self.custom.strategies) for name, own in self.choices.items())
        raw = [
            part.name for method in methods for part in method.parts if part.takes_raw_inputs and not self.custom.model
        ]
        return describe_data(self.corpus, self.curricula[seed].tasks, seed, raw)

    def method_folder(self, method: str) -> Path:
        return self.folder.path / method.replace(":", ".") if len(self.choices) > 1 else self.folder.path


def prepare(request: Request, custom: Custom, origins: Sequence[Any] | None = None) -> Study:
    """`origins` stand in for the names in the `data` setting, where a Python caller brings arrays."""
    request = with_default_head(request)
    devices, out = Devices.first(request.get("devices")), request.get("out")
    finish_commit(path := Path(out).expanduser() if out else default_path(request, data_settings(request)))
    folder = RunFolder(path, request)
    if request.get("jobs") or request.get("slurm"):
        if custom != Custom() or not all(isinstance(origin, str) for origin in origins or ()):
            raise InputError("other processes can only take data from files, and code that is named as module:Name")
        check_spreading(request)
    common = data_settings(request, folder.earlier_defaults)
    earlier = {method: folder.defaults_of(method) for method in request.methods}
    shared = {key: [value] for key, value in common.items()}
    folder.check_settings(dict.fromkeys(request.methods, shared), custom.describe())
    for method in request.methods:  # before the data, which may take long to read
        first = {key: own[0] for key, own in method_choices(request, method, common, (), earlier[method]).items()}
        if not folder.stored:  # a stored run goes on, even as a combination that is refused by now
            build_method(method, first, custom.strategies).check(common["scenario"])
    custom = custom.with_named(first, request.get("metric"))

    backbone = backbone_of(common, folder.spec, folder.path)
    encoder = Encoder(backbone) if backbone else None
    corpus = _read_corpus(request, common, custom, folder, origins, encoder)
    check_filters(backbone := encoder.backbone if encoder else None, folder.spec, folder.path)
    custom = custom.with_adapters(backbone)
    if common["task_sizes"] and common["tasks"] == MAX_TASKS:
        common["tasks"] = task_count(corpus.sources, common)
    shape = corpus.spec.padded_shape
    image_shape = shape if corpus.spec.kind == "images" else ()
    choices = {method: method_choices(request, method, common, image_shape, own) for method, own in earlier.items()}
    folder.check_settings(choices, custom.describe())
    if folder.stored:  # `ewc+xda` continues `ewc_xda`, in the same folders
        choices = dict(zip(folder.stored.methods, choices.values(), strict=True))
    folder.check_sources(corpus)
    curricula = {seed: make_curriculum(corpus, common, seed) for seed in common["seeds"]}
    if common["stream"] != "none":
        curricula = {seed: streamed(curriculum, common, seed) for seed, curriculum in curricula.items()}
    folder.check_tasks(curricula)

    feed = Feed(corpus.pool, corpus.targets(), devices)
    study = Study(request, custom, folder, common, choices, corpus, curricula, devices, feed, {}, backbone)
    gone = [source.name for source in corpus.sources if source.kept_rows is not None]
    for method, own in choices.items():
        for settings in candidates(own):
            check_candidate(settings, shape)
            job = study.job(build_method(method, settings, custom.strategies), settings, common["seeds"][0])
            if gone and any(map(_needs_old_data, job.plan(len(job.tasks) - 1))):
                raise InputError(f"{method} training needs the earlier training files again, but {gone[0]} is gone")
            if (custom.model or custom.optimizer) and not study.measured:
                study.measured.update(custom.measure(trained_shapes(job), job.problem.blank_batch().inputs))
            check_job(job)
    folder.check_measured(study.measured)
    if custom.model and folder.stored and not folder.manifest["measured"]:
        _check_against_checkpoint(folder.path, job)
    return study


def _needs_old_data(stage: Stage) -> bool:
    """Validation examples are kept."""
    return getattr(stage, "all_tasks", False) and getattr(stage, "split", "train") == "train"


def _read_corpus(
    request: Request,
    common: Settings,
    custom: Custom,
    folder: RunFolder,
    origins: Sequence[Any] | None,
    encoder: Encoder | None,
) -> Corpus:
    if "data" not in common:
        return benchmark_corpus(common, request.get("data_dir"), cache_folder(), folder.spec, encoder)
    names, stored = common["data"], folder.manifest.get("sources", [])
    origins = with_kept_sources(folder.path, stored, names, origins or names)
    model = Probe(custom.model) if custom.model else None
    ungrouped = sum(not entry["exact"] for entry in stored)  # Their splits were drawn row by row, and must stay.
    corpus = own_corpus(origins, common, request.get("data_dir"), folder.spec, model, ungrouped, encoder)
    return recognised(folder.path, stored, corpus)


def _check_against_checkpoint(folder: Path, job: Job) -> None:
    """Format 1 did not measure the user's model."""
    place = next(folder.glob("checkpoints/**/seed-*"), None)
    if place and (stored := Checkpoints(place).serving()):
        body = trained_shapes(job).shared["body"]
        overlay({"run": {"learner": {"shared": {"body": body}}}}, stored.arrays, fixed=(BODY,))
