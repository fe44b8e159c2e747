"""Turning settings into the engine's objects."""

import dataclasses
import importlib

import jax

from cl_jax.core.composition import Method
from cl_jax.core.values import Learner, Problem
from cl_jax.data.contract import Contract
from cl_jax.data.tasks import Curriculum
from cl_jax.engine import kernels
from cl_jax.engine.batches import make_tables
from cl_jax.engine.devices import Devices
from cl_jax.engine.job import Job
from cl_jax.engine.network import Clock, Network, make_network
from cl_jax.engine.optimizer import Optimizer
from cl_jax.engine.schedule import Schedule
from cl_jax.engine.step import TrainState
from cl_jax.errors import InputError
from cl_jax.models.stack import stack
from cl_jax.runs.custom import Custom
from cl_jax.settings.benchmarks import ALEXNET_KERNELS
from cl_jax.settings.methods import PARTS, keys_of, parts_of
from cl_jax.settings.setting import Settings


def build_method(name: str, settings: Settings, custom: Custom) -> Method:
    parts = []
    for part in parts_of(name):
        module, _, strategy = PARTS[part].strategy.partition(".")
        fields = {key.partition(".")[2]: settings[key] for key in keys_of(part)} | PARTS[part].fixed
        parts.append(getattr(importlib.import_module(f"cl_jax.strategies.{module}"), strategy)(**fields))
    return Method((*parts, *custom.strategies))


def build_network(
    method: Method, settings: Settings, custom: Custom, outputs: int, contract: Contract, devices: Devices
) -> Network:
    problem = Problem(
        settings["scenario"],
        settings["tasks"],
        outputs,
        contract.padded_shape,
        settings["train.batch_size"],
        input_dtype="int32" if contract.kind == "tokens" else "float32",
        gated=any(part.has_contexts for part in method.parts),
    )
    kernel_sides = ALEXNET_KERNELS if settings["model.kind"] == "alexnet" else ()
    widths, dropout, precision = (settings[f"model.{key}"] for key in ("widths", "dropout", "precision"))
    for part in method.parts:
        if part.needs_layers and custom.model:
            raise InputError(f"{part.name} must know the layers, so it needs a built-in model. With yours, use packnet")
    model = method.architecture(custom.model or stack(widths, dropout, kernel_sides, precision), problem)
    network = make_network(model, problem, devices)
    for part in method.parts:
        if part.needs_sites and not network.problem.sites:
            raise InputError(
                f"{part.name} needs a model that calls cl_jax.activation in place of ReLU. Or use ewc or si"
            )
    return network


def build_job(
    method: Method,
    settings: Settings,
    custom: Custom,
    seed: int,
    curriculum: Curriculum,
    pool: jax.Array,
    contract: Contract,
    devices: Devices,
) -> Job:
    train = {key.removeprefix("train."): value for key, value in settings.items() if key.startswith("train.")}
    unit = train["learning_rate"] if custom.optimizer else 1
    schedule = Schedule(
        plateau=train["schedule"] == "plateau",
        epochs=settings["epochs"],
        rate=train["learning_rate"] / unit,
        patience=train["patience"],
        divisor=train["rate_divisor"],
        min_rate=train["min_rate"] / unit,
        keep_optimizer=train["keep_optimizer"],
        balance_tail=train["balance_tail"],
        keep_statistics=train["keep_statistics"],
    )
    optimizer = Optimizer(train["optimizer"], train["momentum"], train["weight_decay"], custom.optimizer)
    network = build_network(method, settings, custom, curriculum.outputs, contract, devices)
    tables = devices.put(make_tables(curriculum, contract))
    about = {
        "config": settings,
        "custom": custom.describe(),
        "preprocessing": dataclasses.asdict(contract),
        "tasks": [{"classes": task.classes, "outputs": task.outputs} for task in curriculum.tasks],
    }
    return Job(method, network, optimizer, schedule, seed, curriculum.tasks, pool, tables, about)


def trained_shapes(job: Job) -> Learner:
    return _state_shapes(job, Optimizer()).learner.trained()


def check_job(job: Job) -> None:
    """Finds, without computing anything, what would otherwise fail in the middle of training."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(_state_shapes(job, job.optimizer)))
    if size > (memory := job.network.devices.memory()):
        raise InputError(
            f"the model and the method's state need {size / 1e9:,.3g} GB, but the device has {memory / 1e9:.3g} GB: "
            "lower model.widths, --tasks or the buffer's capacity"
        )
    for task in range(min(2, len(job.tasks))):
        job.plan(task)


def _state_shapes(job: Job, optimizer: Optimizer) -> TrainState:
    return kernels.initialise.eval_shape(job.network, optimizer, job.method, job.tables, Clock.at(job.seed, 0))
