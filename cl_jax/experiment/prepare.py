"""Everything before training: read the data, fill in the settings, and refuse bad input while nothing has changed."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cl_jax.config.schema import MAX_TASKS, Config
from cl_jax.config.setting import Settings
from cl_jax.core.composition import Combination
from cl_jax.core.extensions import ScoringHead
from cl_jax.core.values import Learner
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import Curriculum, make_curriculum, streamed, task_count
from cl_jax.data.tasks.description import describe_data
from cl_jax.errors import InputError
from cl_jax.experiment.backbone import backbone_of, check_filters, with_default_head
from cl_jax.experiment.batches import Feed
from cl_jax.experiment.build import build_job, check_job, state_shapes
from cl_jax.experiment.defaults import candidates, check_candidate, method_choices, shared_config
from cl_jax.experiment.folder import RunFolder, default_path, finish_commit
from cl_jax.experiment.job import Job
from cl_jax.experiment.reading import read_corpus
from cl_jax.experiment.request import Request
from cl_jax.experiment.results import RESULTS
from cl_jax.experiment.user_code import UserCode
from cl_jax.methods.names import build_method
from cl_jax.models.probe import Probe
from cl_jax.pretrained.backbone import Backbone
from cl_jax.pretrained.encoder import Encoder
from cl_jax.runtime.devices import Devices
from cl_jax.runtime.workers import check_slurm
from cl_jax.storage.checkpoints import Checkpoints
from cl_jax.storage.files import Content, is_present
from cl_jax.storage.migrations.manifest import lacks_sizes
from cl_jax.storage.stored_arrays import restored
from cl_jax.training.optimizer import Optimizer


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A request that is ready to train: methods, their candidate settings, and seeds, on one corpus.

    Attributes:
        config: the settings that all methods share.
        candidates: for each method, a config for each combination of its swept values.
        places: for each method, the folder of each candidate's checkpoints.
        curricula: the tasks of each seed.
        manifest: what the folder records when training begins.
    """

    request: Request
    user_code: UserCode
    folder: RunFolder
    config: Config
    candidates: dict[str, list[Config]]
    places: dict[str, list[str]]
    corpus: Corpus
    curricula: dict[int, Curriculum]
    backbone: Backbone | None
    devices: Devices
    feed: Feed
    manifest: Content = dataclasses.field(default_factory=dict)

    @property
    def all_candidates(self) -> list[Config]:
        return [config for configs in self.candidates.values() for config in configs]

    def job(self, config: Config, seed: int, method: Combination | None = None) -> Job:
        """Return what trains one config on one seed, by default with the config's own method."""
        method = method or self._method(config)
        curriculum = self.curricula[seed]
        return build_job(method, config, self.user_code, seed, curriculum, self.feed, self.corpus.spec, self.devices)

    def describe(self) -> str:
        """Return how the data was read and split, for a person to check."""
        seed = self.config.seeds[0]
        heads_on_raw_inputs = []
        if not self.user_code.model:
            for configs in self.candidates.values():
                heads_on_raw_inputs += [head.name for head in self._method(configs[0]).of_kind(ScoringHead)]
        return describe_data(self.corpus, self.curricula[seed].tasks, seed, heads_on_raw_inputs)

    def method_folder(self, method: str) -> Path:
        """Return where a method's checkpoints and results lie. In a comparison, each has a subfolder."""
        if len(self.candidates) == 1:
            return self.folder.path
        return self.folder.path / method.replace(":", ".")

    def results_folder(self, method: str) -> Path:
        """Return where a method's results lie now. The first method's move only once others have joined it."""
        has_not_moved = method == self.folder.first_method and is_present(self.folder.path / RESULTS)
        return self.folder.path if has_not_moved else self.method_folder(method)

    def _method(self, config: Config) -> Combination:
        return build_method(config.method, config.parameters, self.user_code.strategies)


def prepare(request: Request, user_code: UserCode, origins: Sequence[Any] | None = None) -> Experiment:
    """Read the request's data, and check all that can be checked without training.

    `origins` stand in for the names in the `data` setting, where a Python caller brings arrays.
    """
    request = with_default_head(request)
    devices = Devices.first(request.launch.devices)
    folder = _open_run_folder(request)
    _check_workers_can_run(request, user_code, origins)
    stored_defaults = {method: folder.defaults_of(method) for method in request.methods}
    config = shared_config(request, stored_defaults[request.methods[0]])

    # These checks come before the data, which may take long to read.
    early_config = _check_methods(request, config, stored_defaults, folder, user_code)
    user_code = user_code.with_named(early_config, request.launch.metric)
    fingerprints = user_code.fingerprints(request.methods, early_config)

    corpus, backbone = _read_data(request, config, folder, user_code, origins)
    user_code = user_code.with_adapters(backbone)
    if config.task_sizes and config.tasks == MAX_TASKS:
        config = dataclasses.replace(config, tasks=task_count(corpus.sources, config))

    image_shape = corpus.spec.padded_shape if corpus.spec.kind == "images" else ()
    choices = {
        method: method_choices(request, method, config, image_shape, stored_defaults[method])
        for method in request.methods
    }
    folder.check_settings(choices, user_code)
    choices = folder.as_stored(choices)
    folder.check_sources(corpus)
    gone = [source.name for source in corpus.sources if source.kept_rows is not None]
    if gone and folder.grows(choices):
        raise InputError(f"a further method, seed or swept value must learn every task, but {gone[0]} is gone")
    curricula = {seed: _curriculum(corpus, config, seed) for seed in config.seeds}
    folder.check_tasks(curricula)

    experiment = Experiment(
        request=request,
        user_code=user_code,
        folder=folder,
        config=config,
        candidates={method: candidates(method, choices[method]) for method in choices},
        places={method: folder.candidate_places(method, choices[method]) for method in choices},
        corpus=corpus,
        curricula=curricula,
        backbone=backbone,
        devices=devices,
        feed=Feed(corpus.pool, corpus.targets(), devices),
    )
    sizes = _check_candidates(experiment)
    folder.check_sizes(sizes)
    folder.check_code(fingerprints)
    if user_code.model and lacks_sizes(folder.manifest):
        _check_model_against_checkpoint(experiment)
    about_code = {"custom": user_code.describe(), "measured": sizes, "code": fingerprints}
    manifest = folder.next_manifest(request, choices, corpus, curricula, about_code)
    return dataclasses.replace(experiment, manifest=manifest)


def _open_run_folder(request: Request) -> RunFolder:
    out = request.launch.out
    path = Path(out).expanduser() if out else default_path(request, shared_config(request))
    finish_commit(path)
    return RunFolder(path, request)


def _check_workers_can_run(request: Request, user_code: UserCode, origins: Sequence[Any] | None) -> None:
    if not request.launch.jobs and not request.launch.slurm:
        return
    if user_code != UserCode() or not all(isinstance(origin, str) for origin in origins or ()):
        raise InputError("other processes can only take data from files, and code that is named as module:Name")
    if request.launch.slurm:
        check_slurm(request.launch.slurm)


def _check_methods(
    request: Request, shared: Config, stored_defaults: dict[str, Settings], folder: RunFolder, user_code: UserCode
) -> Config:
    """Check what does not depend on the data, and return a config that holds the settings of the user's model."""
    shared_choices = {key: [value] for key, value in shared.shared().items()}
    folder.check_settings(dict.fromkeys(request.methods, shared_choices), user_code)
    for method in request.methods:
        config = candidates(method, method_choices(request, method, shared, (), stored_defaults[method]))[0]
        if not folder.stored_name(method):  # A stored method goes on, even as a combination that a new run may not use.
            build_method(method, config.parameters, user_code.strategies).check(shared.scenario)
    return config


def _read_data(
    request: Request, config: Config, folder: RunFolder, user_code: UserCode, origins: Sequence[Any] | None
) -> tuple[Corpus, Backbone | None]:
    backbone = backbone_of(config, folder.spec, folder.path)
    encoder = Encoder(backbone) if backbone else None
    corpus = read_corpus(
        config,
        origins,
        request.launch.data_dir,
        folder=folder.path,
        stored_sources=folder.manifest.get("sources", []),
        spec=folder.spec,
        model=Probe(user_code.model) if user_code.model else None,
        encoder=encoder,
    )
    if encoder:
        backbone = encoder.backbone  # The encoder draws the filters of `patches` from the first source.
    check_filters(backbone, folder.spec, folder.path)
    return corpus, backbone


def _curriculum(corpus: Corpus, config: Config, seed: int) -> Curriculum:
    curriculum = make_curriculum(corpus, config, seed)
    return streamed(curriculum, config, seed) if config.is_stream else curriculum


def _check_candidates(experiment: Experiment) -> dict[str, list[int]]:
    """Refuse a candidate that could not train, and return the sizes of the user's own model and optimiser."""
    user_code = experiment.user_code
    gone = [source.name for source in experiment.corpus.sources if source.kept_rows is not None]
    sizes: dict[str, list[int]] = {}
    for config in experiment.all_candidates:
        check_candidate(config, experiment.corpus.spec.padded_shape)
        job = experiment.job(config, config.seeds[0])
        if gone and _trains_on_all_tasks(job):
            raise InputError(f"{config.method} training needs the earlier training files again, but {gone[0]} is gone")
        if not sizes and (user_code.model or user_code.optimizer):
            sizes = user_code.measure(_trained_shapes(job), job.problem.blank_batch().inputs)
        check_job(job)
    return sizes


def _trains_on_all_tasks(job: Job) -> bool:
    return any(stage.all_tasks and stage.split == "train" for stage in job.stages(len(job.tasks) - 1))


def _trained_shapes(job: Job) -> Learner:
    """Return the shapes of what is trained. The built-in optimiser stands in for the user's, which may not start."""
    return state_shapes(job.trainer.replace(optimizer=Optimizer()), job.capacity).learner.trained()


def _check_model_against_checkpoint(experiment: Experiment) -> None:
    """Refuse a model of the user's that the stored weights do not fit."""
    place = next(experiment.folder.path.glob("checkpoints/**/seed-*"), None)
    checkpoint = Checkpoints(place).serving() if place else None
    if checkpoint:
        job = experiment.job(experiment.all_candidates[-1], experiment.config.seeds[0])
        body = _trained_shapes(job).shared["body"]
        restored({"run": {"learner": {"shared": {"body": body}}}}, checkpoint.arrays)
