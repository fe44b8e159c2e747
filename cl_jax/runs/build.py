"""Turning settings into the engine's objects."""

import dataclasses

import jax
import numpy as np

from cl_jax.core.composition import Method
from cl_jax.core.model import Model
from cl_jax.core.objectives import OBJECTIVES, PerExample, blank_targets
from cl_jax.core.values import Layout, Learner, Problem
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.tasks.curriculum import Curriculum
from cl_jax.engine import kernels
from cl_jax.engine.batches import make_tables
from cl_jax.engine.devices import Devices
from cl_jax.engine.feed import Feed
from cl_jax.engine.job import Job, Stream
from cl_jax.engine.schedule import First, Schedule
from cl_jax.errors import InputError
from cl_jax.models import built_in
from cl_jax.models.stack import Stack
from cl_jax.runs.custom import Custom
from cl_jax.settings.setting import Settings
from cl_jax.training.augmentation import augmentation
from cl_jax.training.building import check_model
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.state import TrainState


def build_problem(
    method: Method, settings: Settings, custom: Custom, outputs: int, spec: InputSpec
) -> tuple[Model, Problem]:
    """With room for all tasks."""
    objective, shape = OBJECTIVES[settings["objective"]], spec.padded_shape
    inputs = jax.ShapeDtypeStruct((1, *shape), "int32" if spec.kind == "tokens" else "float32")
    sizes = (settings["tasks"], outputs, shape, settings["train.batch_size"])
    layout = Layout.of(inputs, blank_targets(objective, outputs))
    stream, init = settings["stream"] != "none", settings["model.init"]
    problem = Problem(settings["scenario"], *sizes, objective=objective, _layout=layout, stream=stream, _init=init)
    layers = (settings[f"model.{key}"] for key in ("kind", "widths", "dropout", "precision"))
    model = custom.with_named(settings).model or built_in(*layers)
    method.check_problem(problem)
    check_model(method, model)
    return model, problem


def build_job(
    method: Method,
    settings: Settings,
    custom: Custom,
    seed: int,
    curriculum: Curriculum,
    feed: Feed,
    spec: InputSpec,
    devices: Devices,
) -> Job:
    train = {key.removeprefix("train."): value for key, value in settings.items() if key.startswith("train.")}
    unit = train["learning_rate"] if custom.optimizer else 1
    schedule = Schedule(
        kind=train["schedule"],
        epochs=settings["epochs"],
        rate=train["learning_rate"] / unit,
        patience=train["patience"],
        divisor=train["rate_divisor"],
        min_rate=train["min_rate"] / unit,
        keep_optimizer=train["keep_optimizer"],
        balance_tail=train["balance_tail"],
        keep_statistics=train["keep_statistics"],
        join_batches=train["join_batches"],
        milestones=train["milestones"],
        first=First(train["first_epochs"], train["first_learning_rate"] / unit, train["first_milestones"]),
    )
    optimizer = Optimizer(train["optimizer"], train["momentum"], train["weight_decay"], custom.optimizer)
    model, problem = build_problem(method, settings, custom, curriculum.outputs, spec)
    changes = (*settings["augment"], *filter(None, [custom.augment]))
    problem = dataclasses.replace(
        problem, augment=augmentation(changes, problem.blank_batch().inputs) if changes else None
    )
    tables = make_tables(curriculum, spec, devices).replace(hides_task=problem.stream)
    stream = Stream(*(settings[f"stream.{key}"] for key in ("visits", "evaluations", "test_examples")))
    if any(part.takes_raw_inputs for part in method.parts) and isinstance(model, Stack):
        tables = tables.replace(mean=np.zeros_like(tables.mean), deviation=np.ones_like(tables.deviation))
    about = {
        "config": settings,
        "custom": custom.describe(),
        "preprocessing": spec.to_stored(),
        "tasks": [{"classes": task.classes, "outputs": task.outputs} for task in curriculum.tasks],
    }
    calibrates = settings["data.calibrate"] and not any(part.calibrates_itself for part in method.parts)
    given = (
        seed,
        curriculum.tasks,
        feed,
        tables,
        about,
        custom.metrics,
        calibrates,
        stream if problem.stream else None,
    )
    return Job(method, model, problem, optimizer, schedule, *given, settings["data.test_every"])


def trained_shapes(job: Job) -> Learner:
    return _state_shapes(job, Optimizer()).learner.trained()


def check_job(job: Job) -> None:
    """Finds, without computing anything, what would otherwise fail in the middle of training."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(_state_shapes(job, job.optimizer)))
    if size > (memory := job.devices.memory()):
        raise InputError(
            f"the model and the method's state need {size / 1e9:,.3g} GB, but the device has {memory / 1e9:.3g} GB: "
            "lower model.widths, --tasks or the buffer's capacity"
        )
    for task in range(min(2, len(job.tasks))):
        if any(getattr(stage, "split", "") == "valid" for stage in job.plan(task)) and not job.has_validation:
            raise InputError("this method chooses on validation data, and data.valid_share=0 leaves none")
    for name, metric in job.metrics:
        _check_metric(name, metric, job.problem)


def _check_metric(name: str, metric: PerExample, problem: Problem) -> None:
    targets = problem.blank_batch().labels.repeat(3, axis=0)
    try:
        shape = jax.eval_shape(metric, jax.ShapeDtypeStruct((3, problem.outputs), "float32"), targets).shape
    except Exception as error:  # a user's code may raise anything
        raise InputError(f"the metric {name} fails on JAX arrays of outputs and targets: {error}") from error
    if shape != (3,):
        raise InputError(f"the metric {name} must give one value an example, not shape {shape} for 3")


def _state_shapes(job: Job, optimizer: Optimizer) -> TrainState:
    return kernels.initialise.eval_shape(job.network, optimizer, job.method, job.tables, job.clock(0))
