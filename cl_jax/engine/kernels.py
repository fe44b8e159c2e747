"""The compiled functions. Each takes many batches in one dispatch, and none depends on which task it is."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.core.composition import Hook, Method
from cl_jax.core.values import Batch, Context, Learner
from cl_jax.engine.batches import Tables
from cl_jax.engine.network import Clock, Network
from cl_jax.engine.optimizer import Optimizer
from cl_jax.engine.step import Fitting, TrainState, train_step
from cl_jax.ops.trees import tree_add, tree_scale, tree_sum

Carry = TypeVar("Carry")
BLOCK = 16

# For code that runs a few times a task at most, where optimising it would take longer than running it.
jit_lightly = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})


class Work(NamedTuple):
    """One dispatch's share of a pass over the data."""

    method: Method
    tables: Tables
    clock: Clock
    batches: Any  # indices; only the first `count` run
    count: Any
    first: Any  # the position of the first within the pass
    total: Any  # batches in the whole pass


class FitReport(NamedTuple):
    loss: jax.Array  # summed over batches
    finite: jax.Array
    monitors: dict[str, jax.Array]


@partial(jit_lightly, static_argnums=(0, 1))
def initialise(network: Network, optimizer: Optimizer, method: Method, tables: Tables, clock: Clock) -> TrainState:
    plain = network.initial(tables, clock.seed, 0)
    unbound = network.context(Method(), plain.replace(own={}, state={}), tables, clock, "measure")
    learner = method.init(plain, unbound)
    state = TrainState(learner, optimizer.init(_current_head(method, learner, 0).trained()))
    return network.devices.replicate(_strongly_typed(state))


@partial(jit_lightly, static_argnums=(0, 1), donate_argnums=3)
def reset_optimizer(network: Network, optimizer: Optimizer, method: Method, state: TrainState) -> TrainState:
    fresh = optimizer.init(_current_head(method, state.learner, 0).trained())
    return network.devices.replicate(TrainState(state.learner, fresh))


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def fit(
    fitting: Fitting, pool: jax.Array, state: TrainState, work: Work, rate: jax.Array
) -> tuple[TrainState, FitReport]:
    method, task, heads = work.method, work.clock.task, state.learner.heads

    def step(carry: tuple[TrainState, jax.Array], batch: Batch, clock: Clock) -> tuple[TrainState, jax.Array]:
        state, loss = train_step(fitting, method, work.tables, carry[0], batch, clock, rate)
        return state, carry[1] + loss

    state = state._replace(learner=_current_head(method, state.learner, task))
    (learner, optimizer), loss = _fold(
        fitting.network, step, (state, jnp.zeros(())), pool, work, fitting.stage.all_tasks
    )
    # A gate turns NaN into 0, so the loss alone could hide a divergence.
    finite = jnp.isfinite(loss + tree_sum(learner.trained()))
    monitors = method.monitor(learner, fitting.context(method, learner, work.tables, work.clock, "measure"))
    if heads is not None and not method.uses_old_heads:
        learner = learner.replace(
            heads=jax.tree.map(lambda stack, one: stack.at[task].set(one[0]), heads, learner.heads)
        )
    return fitting.network.devices.replicate((TrainState(learner, optimizer), FitReport(loss, finite, monitors)))


@partial(jax.jit, static_argnums=0)
def validate(fitting: Fitting, pool: jax.Array, learner: Learner, work: Work) -> jax.Array:
    """The objective (loss plus penalties) and the accuracy, each summed over the examples."""
    method = work.method
    ctx = fitting.context(method, learner, work.tables, work.clock, "measure")
    quadratics = (ops.ewc_penalty(learner.shared, q.anchor, q.stiffness, 1.0) for q in method.quadratics(learner, ctx))
    penalty = method.penalty(learner, ctx) + sum(quadratics)

    def add(total: jax.Array, batch: Batch, clock: Clock) -> jax.Array:
        outputs = ctx.forward(batch)
        objective = outputs.cross_entropy(batch) + method.loss(learner, batch, outputs, ctx) + penalty
        return total + batch.weight.sum() * jnp.stack([objective, outputs.accuracy(batch)])

    return _fold(fitting.network, add, jnp.zeros(2), pool, work, fitting.stage.all_tasks)


@partial(jit_lightly, static_argnums=(0, 1), donate_argnums=2)
def apply(network: Network, hook: Hook, learner: Learner, work: Work, *arguments: Any) -> Learner:
    ctx = _context(network, hook, learner, work, work.clock)
    return network.devices.replicate(_strongly_typed(work.method.update(hook, learner, *arguments, ctx=ctx)))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def sweep(network: Network, hook: Hook, pool: jax.Array, learner: Learner, work: Work) -> Learner:
    def visit(learner: Learner, batch: Batch, clock: Clock) -> Learner:
        return work.method.update(hook, learner, batch, ctx=_context(network, hook, learner, work, clock))

    return _fold(network, visit, learner, pool, work)


@partial(jit_lightly, static_argnums=(0, 1))
def zero_mean(network: Network, hook: Hook, pool: jax.Array, learner: Learner, work: Work) -> Any:
    """Zeros in the shape of what the hook measures."""
    batch, ctx = work.tables.batch(pool, work.batches[0], False), _context(network, hook, learner, work, work.clock)
    shapes = jax.eval_shape(lambda: work.method.call(hook, learner, batch, ctx=ctx))
    return network.devices.replicate(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=5)
def average(
    network: Network, hook: Hook, pool: jax.Array, learner: Learner, work: Work, mean: Any, examples: Any
) -> Any:
    def add(mean: Any, batch: Batch, clock: Clock) -> Any:
        value = work.method.call(hook, learner, batch, ctx=_context(network, hook, learner, work, clock))
        return tree_add(mean, tree_scale(batch.weight.sum() / examples, value))

    return _fold(network, add, mean, pool, work)


def _fold(
    network: Network,
    body: Callable[[Carry, Batch, Clock], Carry],
    carry: Carry,
    pool: jax.Array,
    work: Work,
    mixed: bool = False,
) -> Carry:
    def visit(index: int | jax.Array, carry: Carry) -> Carry:
        position = work.first + index
        key = jax.random.key_data(
            jax.random.fold_in(jax.random.wrap_key_data(work.clock.key, impl="threefry2x32"), position)
        )
        progress = jnp.where(work.total > 1, position / jnp.maximum(work.total - 1, 1), 1)
        batch = work.tables.batch(pool, network.devices.shard(work.batches[index]), mixed)
        return network.devices.replicate(body(carry, batch, work.clock._replace(key=key, progress=progress)))

    if not network.model.runs_in_loops:
        return visit(0, carry)
    if jax.default_backend() == "cpu":
        return jax.lax.fori_loop(0, work.count, visit, carry)

    # At each turn of a loop whose length is traced, a GPU waits for the host. So most steps run in blocks.
    def block(number: jax.Array, carry: Carry) -> Carry:
        return jax.lax.fori_loop(0, BLOCK, lambda index, carry: visit(number * BLOCK + index, carry), carry)

    blocks = work.count // BLOCK
    return jax.lax.fori_loop(blocks * BLOCK, work.count, visit, jax.lax.fori_loop(0, blocks, block, carry))


def _context(network: Network, hook: Hook, learner: Learner, work: Work, clock: Clock) -> Context:
    return network.context(work.method, learner, work.tables, clock, "measure", f"{hook.part}.{hook.function}")


def _current_head(method: Method, learner: Learner, task: int | jax.Array) -> Learner:
    """Only the heads that a step needs, so that its cost does not grow with the number of tasks."""
    if learner.heads is None or method.uses_old_heads:
        return learner
    return learner.replace(heads=jax.tree.map(lambda stack: stack[task][None], learner.heads))


@jax.jit
def copy(tree: Carry) -> Carry:
    """The next step reuses the original's memory."""
    return jax.tree.map(jnp.copy, tree)


def _strongly_typed(tree: Carry) -> Carry:
    """A weakly typed leaf would come back from the next step with another type, and recompile it."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), tree)
