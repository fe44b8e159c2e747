"""Everything before training: read the data, fill in the settings, and refuse bad input while nothing has changed."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cl_jax.config.parsing import Choices, first_values
from cl_jax.config.schema import MAX_TASKS, Config
from cl_jax.core.composition import Combination
from cl_jax.core.extensions import ScoringHead
from cl_jax.core.values import Learner
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import Curriculum, make_curriculum, streamed, task_count
from cl_jax.errors import InputError
from cl_jax.experiment.backbone import backbone_of, check_filters, with_default_head
from cl_jax.experiment.batches import Feed
from cl_jax.experiment.build import build_job, check_job, state_shapes
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.defaults import candidates, check_candidate, method_choices, shared_config
from cl_jax.experiment.description import describe_data
from cl_jax.experiment.folder import RunFolder, default_path
from cl_jax.experiment.job import Job
from cl_jax.experiment.kept import recognised, with_kept_sources
from cl_jax.experiment.launcher import check_spreading
from cl_jax.experiment.request import Request
from cl_jax.experiment.sources import benchmark_corpus, own_corpus
from cl_jax.experiment.staging import finish_commit
from cl_jax.methods.names import build_method
from cl_jax.models.probe import Probe
from cl_jax.pretrained.backbone import Backbone
from cl_jax.pretrained.encoder import Encoder
from cl_jax.runtime.devices import Devices
from cl_jax.storage.checkpoints import Checkpoints
from cl_jax.storage.files import cache_folder
from cl_jax.storage.stored_arrays import restored
from cl_jax.training.optimizer import Optimizer


@dataclasses.dataclass(frozen=True)
class Study:
    """Methods, their candidate settings, and seeds, on one corpus."""

    request: Request
    custom: Custom
    folder: RunFolder
    config: Config  # It holds only what all methods share.
    choices: dict[str, Choices]
    corpus: Corpus
    curricula: dict[int, Curriculum]
    devices: Devices
    feed: Feed
    measured: dict[str, list[int]]  # These are figures of the user's own model and optimiser.
    backbone: Backbone | None
    code: dict[str, str]  # These are the fingerprints of the user's own code.

    def job(self, config: Config, seed: int, method: Combination | None = None) -> Job:
        method = method or build_method(config.method, config.parameters, self.custom.strategies)
        curriculum, spec = self.curricula[seed], self.corpus.spec
        return build_job(method, config, self.custom, seed, curriculum, self.feed, spec, self.devices)

    def describe(self) -> str:
        seed = self.config.seeds[0]
        methods = (build_method(name, first_values(own), self.custom.strategies) for name, own in self.choices.items())
        raw = [part.name for method in methods for part in method.of_kind(ScoringHead) if not self.custom.model]
        return describe_data(self.corpus, self.curricula[seed].tasks, seed, raw)

    def method_folder(self, method: str) -> Path:
        return self.folder.path / method.replace(":", ".") if len(self.choices) > 1 else self.folder.path


def prepare(request: Request, custom: Custom, origins: Sequence[Any] | None = None) -> Study:
    """`origins` stand in for the names in the `data` setting, where a Python caller brings arrays."""
    request = with_default_head(request)
    devices, out = Devices.first(request.launch.devices), request.launch.out
    finish_commit(path := Path(out).expanduser() if out else default_path(request, shared_config(request)))
    folder = RunFolder(path, request)
    if request.launch.jobs or request.launch.slurm:
        if custom != Custom() or not all(isinstance(origin, str) for origin in origins or ()):
            raise InputError("other processes can only take data from files, and code that is named as module:Name")
        check_spreading(request)
    earlier = {method: folder.defaults_of(method) for method in request.methods}
    config = shared_config(request, earlier[request.methods[0]])
    shared = {key: [value] for key, value in config.shared().items()}
    folder.check_settings(dict.fromkeys(request.methods, shared), custom.describe())
    for method in request.methods:  # This comes before the data, which may take long to read.
        first = first_values(method_choices(request, method, config, (), earlier[method]))
        if not folder.stored:  # A stored run goes on, even as a combination that is refused by now.
            build_method(method, first, custom.strategies).check(config.scenario)
    custom = custom.with_named(Config.of(first), request.launch.metric)
    code = custom.fingerprints(request.methods, Config.of(first))

    backbone = backbone_of(config, folder.spec, folder.path)
    encoder = Encoder(backbone) if backbone else None
    corpus = _read_corpus(request, config, custom, folder, origins, encoder)
    check_filters(backbone := encoder.backbone if encoder else None, folder.spec, folder.path)
    custom = custom.with_adapters(backbone)
    if config.task_sizes and config.tasks == MAX_TASKS:
        config = config.changed({"tasks": task_count(corpus.sources, config)})
    shape = corpus.spec.padded_shape
    image_shape = shape if corpus.spec.kind == "images" else ()
    choices = {method: method_choices(request, method, config, image_shape, own) for method, own in earlier.items()}
    folder.check_settings(choices, custom.describe())
    if folder.stored:  # The name `ewc+xda` continues `ewc_xda`, in the same folders.
        choices = dict(zip(folder.stored.methods, map(folder.in_stored_order, choices.values()), strict=True))
    folder.check_sources(corpus)
    curricula = {seed: make_curriculum(corpus, config, seed) for seed in config.seeds}
    if config.is_stream:
        curricula = {seed: streamed(curriculum, config, seed) for seed, curriculum in curricula.items()}
    folder.check_tasks(curricula)

    feed = Feed(corpus.pool, corpus.targets(), devices)
    study = Study(request, custom, folder, config, choices, corpus, curricula, devices, feed, {}, backbone, code)
    gone = [source.name for source in corpus.sources if source.kept_rows is not None]
    for method, own in choices.items():
        for candidate in candidates(method, own):
            check_candidate(candidate, shape)
            job = study.job(candidate, config.seeds[0])
            if gone and any(stage.all_tasks and stage.split == "train" for stage in job.stages(len(job.tasks) - 1)):
                raise InputError(f"{method} training needs the earlier training files again, but {gone[0]} is gone")
            if (custom.model or custom.optimizer) and not study.measured:
                study.measured.update(custom.measure(_trained_shapes(job), job.problem.blank_batch().inputs))
            check_job(job)
    folder.check_measured(study.measured)
    folder.check_code(code)
    if custom.model and folder.stored and not folder.manifest["measured"]:
        _check_against_checkpoint(folder.path, job)
    return study


def _trained_shapes(job: Job) -> Learner:
    """The built-in optimiser stands in for the user's, which may not be able to start."""
    return state_shapes(job.trainer.replace(optimizer=Optimizer()), job.capacity).learner.trained()


def _read_corpus(
    request: Request,
    config: Config,
    custom: Custom,
    folder: RunFolder,
    origins: Sequence[Any] | None,
    encoder: Encoder | None,
) -> Corpus:
    if not config.data.sources:
        return benchmark_corpus(config, request.launch.data_dir, cache_folder(), folder.spec, encoder)
    names, stored = config.data.sources, folder.manifest.get("sources", [])
    origins = with_kept_sources(folder.path, stored, names, origins or names)
    model = Probe(custom.model) if custom.model else None
    ungrouped = sum(not entry["exact"] for entry in stored)  # Their splits were drawn row by row, and must stay.
    corpus = own_corpus(origins, config, request.launch.data_dir, folder.spec, model, ungrouped, encoder)
    return recognised(folder.path, stored, corpus)


def _check_against_checkpoint(folder: Path, job: Job) -> None:
    """Where the manifest has no figures of the user's model, the stored weights tell whether it is the same."""
    place = next(folder.glob("checkpoints/**/seed-*"), None)
    if place and (stored := Checkpoints(place).serving()):
        body = _trained_shapes(job).shared["body"]
        restored({"run": {"learner": {"shared": {"body": body}}}}, stored.arrays)
