"""iCaRL (Rebuffi et al., 2017): exemplars chosen by herding, distillation, and the nearest mean of exemplars.

The loss is the cross-entropy plus a softmax distillation, in place of the paper's one sigmoid for each class.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, POSITIVE, setting
from cl_jax.core.stages import Apply, Plan, Sweep
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal
from cl_jax.errors import InputError
from cl_jax.methods.replay.buffer import Buffer, Replay, check_classes, class_of
from cl_jax.ops.trees import Params, tree_row


class State(NamedTuple):
    examples: dict[str, Any]
    offered: jax.Array
    ranks: jax.Array  # This is each exemplar's herding rank within its class.
    candidates: Buffer  # These are the current task's examples.
    teacher: dict[str, Params]
    means: jax.Array  # [heads, outputs, features]


class ICaRL(Replay):
    """iCaRL replays exemplars and predicts their nearest mean.

    After a task, `ops.herding_ranks` chooses each class's exemplars. Later tasks replay them, and distil the old
    network on both old and new examples. The class whose exemplars have the nearest mean feature is predicted (Rebuffi
    et al., 2017).

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.ICaRL(capacity=500)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10, scenario="class")
    """

    capacity: int = setting(2000, "number of exemplars stored", "[1, 1e7]")
    balanced: bool = False
    candidates: int = setting(5000, "number of a task's examples that herding chooses from", "[1, 1e7]")
    strength: float = setting(1.0, "weight of the distillation", AT_LEAST_ZERO)
    temperature: float = setting(2.0, "temperature of the distillation", POSITIVE)

    name = "icarl"
    needs_heads = True
    takes_streams = False

    def check_problem(self, problem: Problem) -> None:
        check_classes(self.name, problem)
        if self.capacity < problem.outputs:
            raise InputError(f"icarl.capacity must be at least the {problem.outputs} classes")

    def init(self, learner: Learner, ctx: Context) -> Learner:
        width = jax.eval_shape(lambda: ctx.forward(ctx.problem.blank_batch()).features).shape[1]
        means = jnp.zeros((ctx.problem.heads, ctx.problem.outputs, width))
        ranks = jnp.full(self.capacity, self.capacity)
        pool = self._empty(self.candidates, ctx)
        return learner.replace(state=State(*self._empty(self.capacity, ctx), ranks, pool, _weights(learner), means))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Sweep(self.offer), Apply(self.herd)])

    def rehearsals(self, learner: Learner, ctx: Context) -> list[Rehearsal]:
        return [self.rehearsal(learner, ctx.key, ctx)]

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        def distilled(batch: Batch, outputs: Outputs) -> jax.Array:
            old = ctx.outputs_through(ctx.task - 1)[batch.task * (ctx.problem.scenario == "task")]
            teacher_logits = ctx.forward(batch, mode="measure", **learner.state.teacher).logits
            return batch.mean(ops.distillation_loss(outputs.logits, teacher_logits, old, self.temperature))

        (old,) = outputs.rehearsed
        return old.loss(ctx) + self.strength * (distilled(batch, outputs) + distilled(old.batch, old.outputs))

    def offer(self, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        return learner.with_state(candidates=self._offered(learner.state.candidates, batch, ctx))

    def herd(self, learner: Learner, ctx: Context) -> Learner:
        """The lowest ranks stay, so that all classes shrink alike and keep their first exemplars."""
        state, pool, slots = learner.state, learner.state.candidates, ctx.problem.heads * ctx.problem.outputs
        classes = jnp.where(jnp.arange(self.candidates) < pool.offered, class_of(pool.examples, ctx), slots)
        most = -(-self.capacity // ctx.outputs_through(ctx.task).sum())
        new = ops.herding_ranks(_features(pool.examples, pool.offered, state.means.shape[2], ctx), classes, slots, most)
        ranks = jnp.concatenate([state.ranks, jnp.where(new < most, new, self.capacity)])
        kept = jnp.argsort(ranks)[: self.capacity]
        examples = jax.tree.map(lambda *parts: jnp.concatenate(parts)[kept], state.examples, pool.examples)
        filled = jnp.sum(ranks[kept] < self.capacity, dtype=jnp.int32)
        features = _features(examples, filled, state.means.shape[2], ctx)
        sums = jax.ops.segment_sum(features, class_of(examples, ctx), slots)
        means = ops.unit_length(sums).reshape(state.means.shape)
        emptied = optax.tree.zeros_like(pool)
        return learner.replace(state=State(examples, filled, ranks[kept], emptied, _weights(learner), means))

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        """Among means of unit length, the nearest has the greatest product with the features."""
        nearest = {"kernel": learner.state.means.mT, "bias": jnp.zeros(learner.state.means.shape[:2])}
        if learner.heads is not None:
            return learner.replace(heads=optax.tree.where(ctx.ended, nearest, learner.heads))
        head = optax.tree.where(ctx.ended, tree_row(nearest, 0), learner.shared["head"])
        return learner.replace(shared=learner.shared | {"head": head})


def _weights(learner: Learner) -> dict[str, Params]:
    return {"shared": learner.shared, "heads": learner.heads, "stats": learner.stats}


def _features(examples: dict[str, Any], count: jax.Array, width: int, ctx: Context) -> jax.Array:
    """Return features of unit length for the first `count` examples, and zeros for the rest."""
    capacity, size = len(examples["task"]), ctx.problem.batch_size

    def add(number: jax.Array, found: jax.Array) -> jax.Array:
        rows = number * size + jnp.arange(size)
        own = tree_row(examples, rows)
        features = ctx.forward(Batch(own["inputs"], own["labels"], own["task"], jnp.ones(size))).features
        return found.at[rows].set(ops.unit_length(features) * (rows < count)[:, None], mode="drop")

    return jax.lax.fori_loop(0, -(-jnp.minimum(count, capacity) // size), add, jnp.zeros((capacity, width)))
