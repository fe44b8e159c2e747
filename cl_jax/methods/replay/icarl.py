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
from cl_jax.methods.replay.buffer import Buffer, Replay, as_batch, check_classes, class_of, head_of
from cl_jax.ops.trees import Params, tree_row


class ICaRLState(NamedTuple):
    """A `Buffer` of exemplars, with what chooses them and what is made from them.

    Attributes:
        examples: the exemplars.
        offered: their number.
        ranks: each exemplar's herding rank within its class.
        candidates: a sample of the current task's examples.
        teacher: the network at the end of the last task.
        means: each class's mean feature, `[heads, outputs, features]`.
    """

    examples: dict[str, Any]
    offered: jax.Array
    ranks: jax.Array
    candidates: Buffer
    teacher: dict[str, Params]
    means: jax.Array


class ICaRL(Replay):
    """iCaRL replays exemplars and predicts their nearest mean.

    After a task, `ops.herding_ranks` chooses each class's exemplars. Later tasks replay them, and distil the old
    network on both old and new examples. The class whose exemplars have the nearest mean feature is predicted (Rebuffi
    et al., 2017).
    """

    capacity: int = setting(2000, "number of exemplars stored", "[1, 1e7]")
    balanced: bool = False
    candidates: int = setting(5000, "number of a task's examples that herding chooses from", "[1, 1e7]")
    strength: float = setting(1.0, "weight of the distillation", AT_LEAST_ZERO)
    temperature: float = setting(2.0, "temperature of the distillation", POSITIVE)

    name = "icarl"
    title = "iCaRL"
    needs_heads = True
    takes_streams = False

    def check_problem(self, problem: Problem) -> None:
        check_classes(self.name, problem)
        if self.capacity < problem.outputs:
            raise InputError(f"icarl.capacity must be at least the {problem.outputs} classes")

    def init(self, learner: Learner, ctx: Context) -> Learner:
        width = jax.eval_shape(lambda: ctx.forward(ctx.problem.blank_batch()).features).shape[1]
        exemplars = self._empty_buffer(self.capacity, ctx)
        state = ICaRLState(
            examples=exemplars.examples,
            offered=exemplars.offered,
            ranks=jnp.full(self.capacity, self.capacity),
            candidates=self._empty_buffer(self.candidates, ctx),
            teacher=_teacher(learner),
            means=jnp.zeros((ctx.problem.heads, ctx.problem.outputs, width)),
        )
        return learner.replace(state=state)

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Sweep(self.offer), Apply(self.herd)])

    def rehearsals(self, learner: Learner, ctx: Context) -> list[Rehearsal]:
        return [self.rehearsal(learner, ctx.key, ctx)]

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        def distillation(batch: Batch, outputs: Outputs) -> jax.Array:
            old_classes = ctx.outputs_through(ctx.task - 1)[head_of(batch.task, ctx)]
            teacher_logits = ctx.forward(batch, mode="measure", **learner.state.teacher).logits
            return batch.mean(ops.distillation_loss(outputs.logits, teacher_logits, old_classes, self.temperature))

        (replayed,) = outputs.rehearsed
        replayed_loss = replayed.loss(ctx)
        distilled = distillation(batch, outputs) + distillation(replayed.batch, replayed.outputs)
        return replayed_loss + self.strength * distilled

    def offer(self, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        """Offer a batch to the candidates, from which `herd` chooses the exemplars."""
        return learner.with_state(candidates=self._add_to_buffer(learner.state.candidates, batch, ctx))

    def herd(self, learner: Learner, ctx: Context) -> Learner:
        """Add the task's exemplars, and take each class's mean feature anew."""
        state = learner.state
        heads, outputs, width = state.means.shape

        # The lowest ranks stay, so that all classes shrink alike and keep their first exemplars.
        ranks = jnp.concatenate([state.ranks, self._rank_candidates(state, ctx)])
        kept = jnp.argsort(ranks)[: self.capacity]
        examples = jax.tree.map(lambda *parts: jnp.concatenate(parts)[kept], state.examples, state.candidates.examples)
        filled = jnp.sum(ranks[kept] < self.capacity, dtype=jnp.int32)

        features = _unit_features(examples, filled, width, ctx)
        sums = jax.ops.segment_sum(features, class_of(examples, ctx), heads * outputs)
        return learner.with_state(
            examples=examples,
            offered=filled,
            ranks=ranks[kept],
            candidates=optax.tree.zeros_like(state.candidates),
            teacher=_teacher(learner),
            means=ops.unit_length(sums).reshape(state.means.shape),
        )

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        """Make the means the head: among means of unit length, the nearest has the greatest product with a feature."""
        nearest = {"kernel": learner.state.means.mT, "bias": jnp.zeros(learner.state.means.shape[:2])}
        if learner.heads is not None:
            return learner.replace(heads=optax.tree.where(ctx.ended, nearest, learner.heads))
        head = optax.tree.where(ctx.ended, tree_row(nearest, 0), learner.shared["head"])
        return learner.replace(shared=learner.shared | {"head": head})

    def _rank_candidates(self, state: ICaRLState, ctx: Context) -> jax.Array:
        """Return each candidate's herding rank in its class, or `capacity` if it is beyond the class's share."""
        heads, outputs, width = state.means.shape
        class_count = heads * outputs
        examples, offered = state.candidates
        classes = jnp.where(jnp.arange(self.candidates) < offered, class_of(examples, ctx), class_count)
        per_class = -(-self.capacity // ctx.outputs_through(ctx.task).sum())  # The division rounds up.
        ranks = ops.herding_ranks(_unit_features(examples, offered, width, ctx), classes, class_count, per_class)
        return jnp.where(ranks < per_class, ranks, self.capacity)


def _teacher(learner: Learner) -> dict[str, Params]:
    return {"shared": learner.shared, "heads": learner.heads, "stats": learner.stats}


def _unit_features(examples: dict[str, Any], count: jax.Array, width: int, ctx: Context) -> jax.Array:
    """Return features of unit length for the first `count` examples, and zeros for the rest."""
    capacity = len(examples["task"])
    size = ctx.problem.batch_size

    def add_batch(number: jax.Array, all_features: jax.Array) -> jax.Array:
        rows = number * size + jnp.arange(size)
        features = ctx.forward(as_batch(tree_row(examples, rows))).features
        return all_features.at[rows].set(ops.unit_length(features) * (rows < count)[:, None], mode="drop")

    batches = -(-jnp.minimum(count, capacity) // size)  # The division rounds up.
    return jax.lax.fori_loop(0, batches, add_batch, jnp.zeros((capacity, width)))
