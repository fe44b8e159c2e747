"""The reservoir buffer that the rehearsal methods share. A task's examples are offered once, when it ends."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.core.stages import Plan, Sweep
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.ops.trees import Params, tree_row


class Buffer(NamedTuple):
    examples: dict[str, jax.Array]
    offered: jax.Array


class Replay(Strategy):
    capacity: int

    uses_old_heads = True
    claims = ("what is replayed",)

    def stored(self, batch: Batch, ctx: Context) -> dict[str, jax.Array]:
        return {"inputs": batch.inputs, "labels": batch.labels, "task": jnp.full_like(batch.labels, batch.task)}

    def init(self, me: Learner, ctx: Context) -> Learner:
        inputs = jnp.zeros((1, *ctx.problem.input_shape), ctx.problem.input_dtype)
        one = Batch(inputs, jnp.zeros(1, jnp.int32), ctx.task, jnp.ones(1))
        shapes = jax.eval_shape(lambda: self.stored(one, ctx))
        examples = jax.tree.map(lambda leaf: jnp.zeros((self.capacity, *leaf.shape[1:]), leaf.dtype), shapes)
        return me.replace(state=Buffer(examples, jnp.zeros((), jnp.int32)))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Sweep(self.offer)])

    def offer(self, me: Learner, batch: Batch, ctx: Context) -> Learner:
        real = batch.weight > 0
        slots = ops.reservoir_slots(ctx.key, me.state.offered, real, self.capacity)
        new = self.stored(batch, ctx)
        examples = jax.tree.map(lambda kept, new: kept.at[slots].set(new, mode="drop"), me.state.examples, new)
        return me.replace(state=Buffer(examples, me.state.offered + real.sum(dtype=jnp.int32)))

    def sample(self, me: Learner, key: jax.Array, ctx: Context) -> tuple[Batch, Params]:
        """A batch, and all that is stored for it. During the first task these are zeros, which must not count."""
        filled = jnp.minimum(me.state.offered, self.capacity)
        size = ctx.problem.batch_size
        drawn = tree_row(me.state.examples, jax.random.randint(key, (size,), 0, jnp.maximum(filled, 1)))
        return Batch(drawn["inputs"], drawn["labels"], drawn["task"], jnp.ones(size)), drawn

    def replayed_loss(self, me: Learner, key: jax.Array, ctx: Context, **weights: Params) -> jax.Array:
        sample_key, dropout_key = jax.random.split(key)
        batch, _ = self.sample(me, sample_key, ctx)
        return (ctx.task > 0) * ctx.forward(batch, key=dropout_key, **weights).cross_entropy(batch)
