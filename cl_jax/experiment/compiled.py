"""The trainer's functions, compiled. Each takes a chunk of batches in one dispatch, and none depends on the task."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from cl_jax.core.values import Batch
from cl_jax.experiment.batches import Chunk
from cl_jax.runtime.devices import Devices
from cl_jax.training import initialisation
from cl_jax.training.network import Network
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import StepInfo, TrainerState, blank_state
from cl_jax.training.trainer import StepFunction, Trainer

Carry = TypeVar("Carry")
BLOCK = 16  # On an accelerator, steps run in loops of this fixed length.

# This is for code that runs a few times a task at most, where optimising it would take longer than running it.
jit_lightly = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})


class FitReport(NamedTuple):
    """What a chunk's optimiser steps tell the host.

    Attributes:
        sums: the steps' metrics, summed over the batches.
        finite: whether the loss and all trained values are finite.
        monitors: what the method's `monitor` returns after the last step.
        contexts: it ends with the context that the method chose for each of a stream's batches.
    """

    sums: dict[str, jax.Array]
    finite: jax.Array
    monitors: dict[str, jax.Array]
    contexts: jax.Array


FitFunction = Callable[..., tuple[TrainerState, FitReport]]  # It takes the arguments of `fit`.


@partial(jax.jit, donate_argnums=1)
def fit(
    trainer: Trainer, state: TrainerState, stage: TaskStage, chunk: Chunk, rate: jax.Array
) -> tuple[TrainerState, FitReport]:
    """Take an optimiser step on each batch of the chunk."""

    def loop(step: StepFunction, state: TrainerState) -> tuple[TrainerState, FitReport]:
        def take_step(carry: Any, batch: Batch) -> Any:
            state, sums, contexts = carry
            state, metrics = step(state, batch)
            if "context" in metrics:
                contexts = jnp.append(contexts[1:], metrics["context"])
            return state, {name: total + metrics[name] for name, total in sums.items()}, contexts

        summed = ["loss", "accuracy"] if trainer.problem.objective.metric_name == "accuracy" else ["loss"]
        sums = dict.fromkeys(summed, jnp.zeros(()))
        contexts = jnp.zeros(len(chunk.batches), jnp.int32)
        state, sums, contexts = _fold(take_step, (state, sums, contexts), stage, chunk)
        # A gate turns NaN into 0, so the loss alone could hide a divergence.
        finite = jnp.isfinite(sums["loss"] + optax.tree.sum(state.learner.trained()))
        ctx = stage.context(trainer.method, state.learner, StepInfo.of(state, stage.name, stage.repeat))
        return state, FitReport(sums, finite, trainer.method.monitor(state.learner, ctx), contexts)

    return chunk.data.devices.replicate(trainer.run_steps(state, stage, loop, rate))


@jax.jit
def validate(trainer: Trainer, state: TrainerState, stage: TaskStage, chunk: Chunk) -> jax.Array:
    """Return the loss with all penalties, and the objective's metric, each summed over the examples."""
    penalty = trainer.penalty(state, stage)

    def add(total: jax.Array, batch: Batch) -> jax.Array:
        metrics = trainer.validate(state, batch, stage)
        means = [metrics["loss"] + penalty, metrics[trainer.problem.objective.metric_name]]
        return total + batch.weight.sum() * jnp.stack(means)

    return _fold(add, jnp.zeros(2), stage, chunk)


@partial(jax.jit, donate_argnums=(1, 4))
def visit(
    trainer: Trainer, state: TrainerState, stage: TaskStage, chunk: Chunk, mean: Any, examples: Any
) -> tuple[TrainerState, Any]:
    """Run a `Sweep`, or add the chunk's part to the `mean` of an `Average` over so many `examples`."""

    def loop(step: StepFunction, state: TrainerState) -> tuple[TrainerState, Any]:
        def add(carry: tuple[TrainerState, Any], batch: Batch) -> tuple[TrainerState, Any]:
            state, mean = carry
            state, value = step(state, batch)
            return state, optax.tree.add_scale(mean, batch.weight.sum() / examples, value)

        return _fold(add, (state, mean), stage, chunk)

    return trainer.run_steps(state, stage, loop)


@jit_lightly
def zero_mean(trainer: Trainer, state: TrainerState, stage: TaskStage, chunk: Chunk) -> Any:
    """Return zeros in the shape of what the stage's steps return."""
    batch = chunk.batch(0, stage.all_tasks)

    def take_one_step() -> tuple[TrainerState, Any]:
        return trainer.run_steps(state, stage, lambda step, state: step(state, batch))

    _, shapes = jax.eval_shape(take_one_step)
    return chunk.data.devices.replicate(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes))


@partial(jit_lightly, static_argnums=(0, 1))
def init(devices: Devices, network: Network, trainer: Trainer, seed: Any, classes: Any) -> TrainerState:
    """Return the untrained state. The network comes from outside `jit`, since a method's settings may shape it."""
    state = blank_state(jax.random.key(seed, impl="threefry2x32"), classes)
    return devices.replicate(initialisation.untrained(network, trainer.optimizer, trainer.method, state))


@partial(jit_lightly, static_argnums=(0, 1))
def grow(devices: Devices, network: Network, trainer: Trainer, state: TrainerState, classes: Any) -> TrainerState:
    """Return the state with a place for each row of `classes`."""
    state = state._replace(classes=classes)
    return devices.replicate(initialisation.grown(network, trainer.optimizer, trainer.method, state))


@partial(jit_lightly, static_argnums=0, donate_argnums=2)
def begin_stage(devices: Devices, trainer: Trainer, state: TrainerState, stage: TaskStage, steps: Any) -> TrainerState:
    return devices.replicate(trainer.begin_stage(state, stage, steps))


@partial(jit_lightly, static_argnums=0, donate_argnums=2)
def end_stage(devices: Devices, trainer: Trainer, state: TrainerState, stage: TaskStage, mean: Any) -> TrainerState:
    return devices.replicate(trainer.end_stage(state, stage, mean))


@jax.jit
def copy(tree: Carry) -> Carry:
    """Copy arrays that must outlive the next step, which reuses the memory of its state."""
    return jax.tree.map(jnp.copy, tree)


def _fold(body: Callable[[Carry, Batch], Carry], carry: Carry, stage: TaskStage, chunk: Chunk) -> Carry:
    """Pass a carry through the `body` for each of the chunk's real batches, in the way that suits the device."""

    def run_batch(index: int | jax.Array, carry: Carry) -> Carry:
        return chunk.data.devices.replicate(body(carry, chunk.batch(index, stage.all_tasks)))

    if not stage.network.model.runs_in_loops:
        return run_batch(0, carry)
    if jax.default_backend() == "cpu":
        return jax.lax.fori_loop(0, chunk.length, run_batch, carry)

    # At each turn of a loop whose length is traced, a GPU waits for the host. So most steps run in blocks.
    def run_block(number: jax.Array, carry: Carry) -> Carry:
        return jax.lax.fori_loop(0, BLOCK, lambda index, carry: run_batch(number * BLOCK + index, carry), carry)

    blocks = chunk.length // BLOCK
    carry = jax.lax.fori_loop(0, blocks, run_block, carry)
    return jax.lax.fori_loop(blocks * BLOCK, chunk.length, run_batch, carry)
