"""Turning a configuration into a trainer and a job."""

import dataclasses
from typing import Any

import jax
import numpy as np

from cl_jax.config.schema import Config
from cl_jax.core.composition import Combination
from cl_jax.core.extensions import ScoringHead
from cl_jax.core.objectives import OBJECTIVES, PerExample, blank_targets
from cl_jax.core.values import Layout, Problem
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.tasks.curriculum import Curriculum
from cl_jax.errors import InputError
from cl_jax.experiment.batches import Feed, make_device_data
from cl_jax.experiment.job import Job
from cl_jax.experiment.streams import StreamJob
from cl_jax.experiment.user_code import UserCode
from cl_jax.models import built_in
from cl_jax.models.stack import Stack
from cl_jax.runtime.devices import Devices
from cl_jax.training.augmentation import augmentation
from cl_jax.training.network import check_model
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.state import TrainerState
from cl_jax.training.trainer import Trainer


def build_trainer(method: Combination, config: Config, user_code: UserCode, outputs: int, spec: InputSpec) -> Trainer:
    """Return the trainer of a method, and refuse a method that does not fit the problem or the model."""
    objective = OBJECTIVES[config.objective]
    train = config.train
    inputs = jax.ShapeDtypeStruct((1, *spec.padded_shape), "int32" if spec.kind == "tokens" else "float32")
    augments: Any = config.augment
    if user_code.augment:
        augments += (user_code.augment,)
    problem = Problem(
        config.scenario,
        config.tasks,
        outputs,
        spec.padded_shape,
        train.batch_size,
        objective=objective,
        stream=config.is_stream,
        augment=augmentation(augments, inputs) if augments else None,
        _layout=Layout.of(inputs, blank_targets(objective, outputs)),
        _init=config.model.init,
    )
    model = user_code.with_named(config).model or built_in(config.model)
    method.check_problem(problem)
    check_model(method, model)
    optimizer = Optimizer(train.optimizer, train.momentum, train.weight_decay, user_code.optimizer)
    # Only what a step reads goes into the trainer, so that a sweep over the rest shares its compiled code.
    return Trainer(method, model, optimizer, dataclasses.replace(problem, tasks=0), train.for_steps())


def build_job(
    method: Combination,
    config: Config,
    user_code: UserCode,
    seed: int,
    curriculum: Curriculum,
    feed: Feed,
    spec: InputSpec,
    devices: Devices,
) -> Job:
    """Return all that decides one training run."""
    trainer = build_trainer(method, config, user_code, curriculum.outputs, spec)
    data = make_device_data(curriculum, spec, devices).replace(hides_task=config.is_stream)
    if method.of_kind(ScoringHead) and isinstance(trainer.model, Stack):
        # A closed-form head reads the inputs as they are.
        data = data.replace(mean=np.zeros_like(data.mean), deviation=np.ones_like(data.deviation))
    about = {
        "config": config.flat(),
        "custom": user_code.describe(),
        "preprocessing": spec.to_stored(),
        "tasks": [{"classes": task.classes, "outputs": task.outputs} for task in curriculum.tasks],
    }
    job_type = StreamJob if config.is_stream else Job
    return job_type(
        trainer, config, seed, curriculum.tasks, feed, data, about, len(curriculum.tasks), user_code.metrics
    )


def state_shapes(trainer: Trainer, capacity: int) -> TrainerState:
    """Return the shapes of a state with places for so many tasks, without computing it."""
    classes = np.ones((capacity, trainer.problem.outputs), bool)
    return jax.eval_shape(lambda: trainer.init(jax.random.key(0), classes=classes))


def check_job(job: Job) -> None:
    """Find, without computing anything, what would otherwise fail in the middle of training."""
    arrays = jax.tree.leaves(state_shapes(job.trainer, job.capacity))
    size = sum(array.size * array.dtype.itemsize for array in arrays)
    memory = job.devices.memory()
    if size > memory:
        raise InputError(
            f"the model and the method's state need {size / 1e9:,.3g} GB, but the device has {memory / 1e9:.3g} GB: "
            "lower model.widths, --tasks or the buffer's capacity"
        )
    for task in range(min(2, len(job.tasks))):
        if any(stage.split == "valid" for stage in job.stages(task)) and not job.has_validation:
            raise InputError("this method chooses on validation data, and data.valid_share=0 leaves none")
    for name, metric in job.metrics:
        _check_metric(name, metric, job.problem)


def _check_metric(name: str, metric: PerExample, problem: Problem) -> None:
    targets = problem.blank_batch().labels.repeat(3, axis=0)
    try:
        shape = jax.eval_shape(metric, jax.ShapeDtypeStruct((3, problem.outputs), "float32"), targets).shape
    except Exception as error:  # A user's code may raise anything.
        raise InputError(f"the metric {name} fails on JAX arrays of outputs and targets: {error}") from error
    if shape != (3,):
        raise InputError(f"the metric {name} must give one value an example, not shape {shape} for 3")
