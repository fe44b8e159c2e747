"""iCaRL (Rebuffi et al., 2017): exemplars chosen by herding, distillation, and the nearest mean of exemplars.

The loss is the cross-entropy plus a softmax distillation, in place of the paper's one sigmoid for each class.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.core.stages import Apply, Plan, Sweep
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal
from cl_jax.errors import InputError
from cl_jax.files import stored_as
from cl_jax.ops.trees import Params, tree_row
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import AT_LEAST_ZERO, POSITIVE
from cl_jax.strategies.replay import Buffer, Replay, check_classes, class_of


@stored_as("examples", "offered", "ranks", "candidates", "teacher", "means")
class State(NamedTuple):
    examples: dict[str, Any]
    offered: jax.Array
    ranks: jax.Array  # each exemplar's place in its class's herd
    candidates: Buffer  # of the current task
    teacher: dict[str, Params]
    means: jax.Array  # [heads, outputs, features]


class ICaRL(Replay):
    capacity: int = setting(2000, "exemplars stored", "[1, 1e7]")
    balanced: bool = False
    candidates: int = setting(5000, "a task's examples that herding chooses from", "[1, 1e7]")
    strength: float = setting(1.0, "weight of the distillation", AT_LEAST_ZERO)
    temperature: float = setting(2.0, "of the distillation", POSITIVE)

    name = "icarl"
    summary = "herded exemplars, distillation, and their nearest mean"
    takes_streams = False

    def check_problem(self, problem: Problem) -> None:
        check_classes(self.name, problem)
        if self.capacity < problem.outputs:
            raise InputError(f"icarl.capacity must be at least the {problem.outputs} classes")

    def init(self, me: Learner, ctx: Context) -> Learner:
        width = jax.eval_shape(lambda: ctx.forward(ctx.problem.blank_batch()).features).shape[1]
        means, ranks = (
            jnp.zeros((ctx.problem.heads, ctx.problem.outputs, width)),
            jnp.full(self.capacity, self.capacity),
        )
        pool = self._empty(self.candidates, ctx)
        return me.replace(state=State(*self._empty(self.capacity, ctx), ranks, pool, _weights(me), means))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Sweep(self.offer), Apply(self.herd)])

    def rehearsals(self, me: Learner, ctx: Context) -> list[Rehearsal]:
        return [self.rehearsal(me, ctx.key, ctx)]

    def loss(self, me: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        def distilled(batch: Batch, outputs: Outputs) -> jax.Array:
            old = ctx.outputs_through(ctx.task - 1)[batch.task * (ctx.problem.scenario == "task")]
            taught = ctx.forward(batch, mode="measure", **me.state.teacher).logits
            return batch.mean(ops.distillation_loss(outputs.logits, taught, old, self.temperature))

        (old,) = outputs.rehearsed
        return old.loss(ctx) + self.strength * (distilled(batch, outputs) + distilled(old.batch, old.outputs))

    def offer(self, me: Learner, batch: Batch, ctx: Context) -> Learner:
        return me.with_state(candidates=self._offered(me.state.candidates, batch, ctx))

    def herd(self, me: Learner, ctx: Context) -> Learner:
        """The lowest ranks stay, so that all classes shrink alike and keep their first exemplars."""
        state, pool, slots = me.state, me.state.candidates, ctx.problem.heads * ctx.problem.outputs
        classes = jnp.where(jnp.arange(self.candidates) < pool.offered, class_of(pool.examples, ctx), slots)
        most = -(-self.capacity // ctx.outputs_through(ctx.task).sum())
        new = ops.herding_ranks(_features(pool.examples, pool.offered, state.means.shape[2], ctx), classes, slots, most)
        ranks = jnp.concatenate([state.ranks, jnp.where(new < most, new, self.capacity)])
        kept = jnp.argsort(ranks)[: self.capacity]
        examples = jax.tree.map(lambda *parts: jnp.concatenate(parts)[kept], state.examples, pool.examples)
        filled = jnp.sum(ranks[kept] < self.capacity, dtype=jnp.int32)
        sums = jax.ops.segment_sum(
            _features(examples, filled, state.means.shape[2], ctx), class_of(examples, ctx), slots
        )
        means = ops.unit_length(sums).reshape(state.means.shape)
        return me.replace(state=State(examples, filled, ranks[kept], optax.tree.zeros_like(pool), _weights(me), means))

    def deploy(self, me: Learner, ctx: Context) -> Learner:
        """Among means of unit length, the nearest has the greatest product with the features."""
        nearest = {"kernel": me.state.means.mT, "bias": jnp.zeros(me.state.means.shape[:2])}
        if me.heads is not None:
            return me.replace(heads=optax.tree.where(ctx.ended, nearest, me.heads))
        return me.replace(
            shared=me.shared | {"head": optax.tree.where(ctx.ended, tree_row(nearest, 0), me.shared["head"])}
        )


def _weights(me: Learner) -> dict[str, Params]:
    return {"shared": me.shared, "heads": me.heads, "stats": me.stats}


def _features(examples: dict[str, Any], count: jax.Array, width: int, ctx: Context) -> jax.Array:
    """Of unit length for the first `count` examples, and 0 for the rest."""
    room, size = len(examples["task"]), ctx.problem.batch_size

    def add(number: jax.Array, found: jax.Array) -> jax.Array:
        rows = number * size + jnp.arange(size)
        own = tree_row(examples, rows)
        features = ctx.forward(Batch(own["inputs"], own["labels"], own["task"], jnp.ones(size))).features
        return found.at[rows].set(ops.unit_length(features) * (rows < count)[:, None], mode="drop")

    return jax.lax.fori_loop(0, -(-jnp.minimum(count, room) // size), add, jnp.zeros((room, width)))
