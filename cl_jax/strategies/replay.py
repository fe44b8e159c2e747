"""The reservoir buffer that the rehearsal methods share. A task's examples are offered once, when it ends."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.core.stages import Plan, Sweep
from cl_jax.core.strategy import Growing
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.files import stored_as
from cl_jax.ops.trees import Params, tree_row
from cl_jax.settings.declared import setting


@stored_as("examples", "offered")
class Buffer(NamedTuple):
    examples: dict[str, Any]
    offered: jax.Array


class Replay(Growing, abstract=True):
    """A base for rehearsal methods: it keeps a uniform sample of all examples so far in its state.

    Attributes:
        capacity: how many examples it stores.
    """

    capacity: int = setting(1100, "examples stored", "[1, 1e7]")

    uses_old_heads = True
    claims = ("what is replayed",)

    def stored(self, batch: Batch, ctx: Context) -> dict[str, Any]:
        """What is kept of a `batch`, as arrays `[examples, ...]`. Extend it to keep more."""
        return {"inputs": batch.inputs, "labels": batch.labels, "task": jnp.full(batch.weight.shape, batch.task)}

    def init(self, me: Learner, ctx: Context) -> Learner:
        """An empty buffer."""
        shapes = jax.eval_shape(lambda: self.stored(ctx.problem.blank_batch(), ctx))
        examples = jax.tree.map(lambda leaf: jnp.zeros((self.capacity, *leaf.shape[1:]), leaf.dtype), shapes)
        return me.replace(state=Buffer(examples, jnp.zeros((), jnp.int32)))

    def plan(self, task: int, problem: Problem) -> Plan:
        """Each `task` of the `problem` ends by offering its examples."""
        return Plan(after=[Sweep(self.offer)])

    def offer(self, me: Learner, batch: Batch, ctx: Context) -> Learner:
        """Gives each example of the `batch` its chance of a place."""
        real = batch.weight > 0
        slots = ops.reservoir_slots(ctx.key, me.state.offered, real, self.capacity)
        new = self.stored(batch, ctx)
        examples = jax.tree.map(lambda kept, new: kept.at[slots].set(new, mode="drop"), me.state.examples, new)
        return me.replace(state=Buffer(examples, me.state.offered + real.sum(dtype=jnp.int32)))

    def sample(self, me: Learner, key: jax.Array, ctx: Context) -> tuple[Batch, Params]:
        """A batch drawn with `key`, and all that is stored for it. The first task's are zeros, which must not count."""
        filled = jnp.minimum(me.state.offered, self.capacity)
        size = ctx.problem.batch_size
        drawn = tree_row(me.state.examples, jax.random.randint(key, (size,), 0, jnp.maximum(filled, 1)))
        return Batch(drawn["inputs"], drawn["labels"], drawn["task"], jnp.ones(size)), drawn

    def replayed_loss(self, me: Learner, key: jax.Array, ctx: Context, **weights: Params) -> jax.Array:
        """The objective's loss on a batch drawn with `key`; 0 in the first task. `weights` go to `ctx.forward`."""
        sample_key, dropout_key = jax.random.split(key)
        batch, _ = self.sample(me, sample_key, ctx)
        return (ctx.task > 0) * ctx.forward(batch, key=dropout_key, **weights).mean(ctx.problem.objective.loss, batch)
