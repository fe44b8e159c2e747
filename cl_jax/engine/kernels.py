"""The compiled functions. Each takes many batches in one dispatch, and none depends on which task it is."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.core.composition import Hook, Method
from cl_jax.core.values import Batch, Learner
from cl_jax.engine.batches import Pool, Tables
from cl_jax.training import passes
from cl_jax.training import state as states
from cl_jax.training.clock import Clock
from cl_jax.training.narrowing import narrowed
from cl_jax.training.network import Network
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.rehearsing import forward_all
from cl_jax.training.state import TrainState
from cl_jax.training.step import Fitting, train_step

Carry = TypeVar("Carry")
BLOCK = 16

# For code that runs a few times a task at most, where optimising it would take longer than running it.
jit_lightly = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})


class Work(NamedTuple):
    """One dispatch's share of a pass over the data."""

    method: Method
    tables: Tables
    clock: Clock
    batches: Any = None  # indices; only the first `count` run
    count: Any = 0  # type: ignore[assignment]
    first: Any = 0  # the position of the first within the pass
    total: Any = 0  # batches in the whole pass


class FitReport(NamedTuple):
    loss: jax.Array  # summed over batches
    finite: jax.Array
    monitors: dict[str, jax.Array]
    placed: jax.Array | None  # it ends with the context that the method chose for each of a stream's batches


@partial(jit_lightly, static_argnums=(0, 1))
def initialise(network: Network, optimizer: Optimizer, method: Method, tables: Tables, clock: Clock) -> TrainState:
    return tables.devices.replicate(states.initialise(network, optimizer, method, clock))


@partial(jit_lightly, static_argnums=(0, 1))
def grow(
    network: Network, optimizer: Optimizer, method: Method, tables: Tables, clock: Clock, state: TrainState
) -> TrainState:
    return tables.devices.replicate(states.grown(network, optimizer, method, state, clock))


@partial(jit_lightly, static_argnums=0, donate_argnums=3)
def reset_optimizer(optimizer: Optimizer, method: Method, tables: Tables, state: TrainState) -> TrainState:
    return tables.devices.replicate(states.with_new_optimizer(optimizer, method, state.learner))


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def fit(fitting: Fitting, pool: Pool, state: TrainState, work: Work, rate: jax.Array) -> tuple[TrainState, FitReport]:
    method, problem = work.method, fitting.network.problem
    start, widen = narrowed(fitting, method, state, work.clock)

    def step(carry: tuple[TrainState, jax.Array, Any], batch: Batch, clock: Clock) -> tuple[TrainState, jax.Array, Any]:
        state, loss, outputs = train_step(fitting, method, carry[0], batch, clock, rate)
        placed = None if carry[2] is None else jnp.append(carry[2][1:], outputs.task.ravel()[0])
        return state, carry[1] + loss, placed

    placed = jnp.zeros(len(work.batches), jnp.int32) if problem.stream and method.finds_boundaries else None
    carry = (start, jnp.zeros(()), placed)
    state, loss, placed = _fold(fitting.network, step, carry, pool, work, fitting.stage.all_tasks)
    # A gate turns NaN into 0, so the loss alone could hide a divergence.
    finite = jnp.isfinite(loss + optax.tree.sum(state.learner.trained()))
    monitors = method.monitor(state.learner, fitting.context(method, state.learner, work.clock, "measure"))
    return work.tables.devices.replicate((widen(state), FitReport(loss, finite, monitors, placed)))


@partial(jax.jit, static_argnums=0)
def validate(fitting: Fitting, pool: Pool, learner: Learner, work: Work) -> jax.Array:
    """The loss with all penalties, and the objective's metric, each summed over the examples."""
    method, objective = work.method, fitting.network.problem.objective
    ctx = fitting.context(method, learner, work.clock, "measure")
    quadratics = (ops.ewc_penalty(learner.shared, q.anchor, q.stiffness, 1.0) for q in method.quadratics(learner, ctx))
    penalty = method.penalty(learner, ctx) + sum(quadratics)

    def add(total: jax.Array, batch: Batch, clock: Clock) -> jax.Array:
        outputs = forward_all(method, learner, batch, ctx, joined=False)
        loss = outputs.mean(objective.loss, batch) + method.loss(learner, batch, outputs, ctx) + penalty
        return total + batch.weight.sum() * jnp.stack([loss, outputs.mean(objective.metric, batch)])  # type: ignore[arg-type]

    return _fold(fitting.network, add, jnp.zeros(2), pool, work, fitting.stage.all_tasks)


@partial(jit_lightly, static_argnums=(0, 1), donate_argnums=2)
def apply(network: Network, hook: Hook, learner: Learner, work: Work, *arguments: Any) -> Learner:
    return work.tables.devices.replicate(passes.update(network, hook, work.method, learner, work.clock, *arguments))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def sweep(network: Network, hook: Hook, pool: Pool, learner: Learner, work: Work) -> Learner:
    def visit(learner: Learner, batch: Batch, clock: Clock) -> Learner:
        return passes.update(network, hook, work.method, learner, clock, batch)

    return _fold(network, visit, learner, pool, work)


@partial(jit_lightly, static_argnums=(0, 1))
def zero_mean(network: Network, hook: Hook, learner: Learner, work: Work) -> Any:
    size = work.tables.devices.padded(network.problem.batch_size)
    batch = jax.tree.map(lambda leaf: leaf.repeat(size, axis=0) if leaf.ndim else leaf, network.problem.blank_batch())
    return work.tables.devices.replicate(passes.zero_mean(network, hook, work.method, learner, work.clock, batch))


@partial(jax.jit, static_argnums=(0, 1, 7), donate_argnums=5)
def average(
    network: Network, hook: Hook, pool: Pool, learner: Learner, work: Work, mean: Any, examples: Any, mixed: bool
) -> Any:
    def add(mean: Any, batch: Batch, clock: Clock) -> Any:
        return passes.add_to_mean(network, hook, work.method, learner, clock, batch, mean, examples)

    return _fold(network, add, mean, pool, work, mixed)


def _fold(
    network: Network,
    body: Callable[[Carry, Batch, Clock], Carry],
    carry: Carry,
    pool: Pool,
    work: Work,
    mixed: bool = False,
) -> Carry:
    def visit(index: int | jax.Array, carry: Carry) -> Carry:
        batch = work.tables.batch(pool, work.tables.devices.shard(work.batches[index]), mixed)
        return work.tables.devices.replicate(body(carry, batch, work.clock.at_batch(work.first + index, work.total)))

    if not network.model.runs_in_loops:
        return visit(0, carry)
    if jax.default_backend() == "cpu":
        return jax.lax.fori_loop(0, work.count, visit, carry)

    # At each turn of a loop whose length is traced, a GPU waits for the host. So most steps run in blocks.
    def block(number: jax.Array, carry: Carry) -> Carry:
        return jax.lax.fori_loop(0, BLOCK, lambda index, carry: visit(number * BLOCK + index, carry), carry)

    blocks = work.count // BLOCK
    return jax.lax.fori_loop(blocks * BLOCK, work.count, visit, jax.lax.fori_loop(0, blocks, block, carry))


@jax.jit
def copy(tree: Carry) -> Carry:
    """The next step reuses the original's memory."""
    return jax.tree.map(jnp.copy, tree)
