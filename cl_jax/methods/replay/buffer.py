"""The buffer that the rehearsal methods share. A task's examples are offered when it ends, a stream's as they pass."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.config.setting import setting
from cl_jax.core.objectives import CLASSIFICATION
from cl_jax.core.stages import Plan, Sweep
from cl_jax.core.strategy import Role, Step, Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem, Rehearsal
from cl_jax.errors import InputError
from cl_jax.ops.trees import Params, tree_row

NO_EXAMPLE = 2.0  # `ops.balanced_slots` takes a priority above 1 for an empty slot, or for padding.


class Buffer(NamedTuple):
    """The stored examples.

    Attributes:
        examples: arrays `[capacity, ...]` by name. A balanced buffer has the priorities of `ops.balanced_slots` too.
        offered: how many examples have been offered to it.
    """

    examples: dict[str, Any]
    offered: jax.Array


class Replay(Strategy, abstract=True):
    """A base for rehearsal methods, whose state holds a uniform sample of all examples so far.

    The sample is a reservoir, as in `ops.reservoir_slots`. A subclass says how the stored examples are used.

    Attributes:
        capacity: how many examples it stores.
        balanced: whether each class gets an equal share of them.

    Examples:
        >>> import cl_jax, jax, numpy as np, optax
        >>> class HalfReplay(cl_jax.Replay):
        ...     def loss(self, learner, batch, outputs, ctx):
        ...         return 0.5 * self.replayed_loss(learner, ctx.key, ctx)
        >>> batch = np.eye(3, dtype="float32"), np.array([0, 1, 1])
        >>> trainer = cl_jax.trainer(HalfReplay(capacity=3), cl_jax.models.mlp([4]), optax.sgd(0.1), outputs=2)
        >>> state = trainer.begin_task(trainer.init(jax.random.key(0), batch[0]), batch)
        >>> state = trainer.end_task(state, [batch])
        >>> state.learner.state["halfreplay"].examples["labels"].tolist()
        [0, 1, 1]
    """

    capacity: int = setting(1100, "number of examples stored", "[1, 1e7]")
    balanced: bool = setting(False, "store equally many of each class")

    uses_old_heads = True
    takes_streams = True
    claims = (Role.REPLAY,)

    def check_problem(self, problem: Problem) -> None:
        """Refuse to balance the buffer if the `problem` has no classes."""
        if self.balanced:
            check_classes(self.name, problem)

    def stored(self, batch: Batch, ctx: Context) -> dict[str, Any]:
        """Return what is kept of a `batch`, as arrays `[examples, ...]`. Extend it to keep more."""
        return {"inputs": batch.inputs, "labels": batch.labels, "task": jnp.full(batch.weight.shape, batch.task)}

    def init(self, learner: Learner, ctx: Context) -> Learner:
        """Give the `learner` an empty buffer."""
        return learner.replace(state=self._empty_buffer(self.capacity, ctx))

    def plan(self, task: int, problem: Problem) -> Plan:
        """End each `task` of the `problem` by offering its examples."""
        return Plan() if problem.stream else Plan(after=[Sweep(self.offer)])

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        """In a stream, offer the `learner` each `step`'s examples, as they were before augmentation."""
        return self.offer(learner, step.batch.unaugmented(), ctx) if ctx.problem.stream else learner

    def offer(self, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        """Give each example of the `batch` its chance of a place in the `learner`'s buffer."""
        return learner.replace(state=self._add_to_buffer(learner.state, batch, ctx))

    def sample(self, learner: Learner, key: jax.Array, ctx: Context) -> tuple[Batch, Params]:
        """Draw a batch with `key` and augment it afresh. Return it with all that is stored for its examples.

        While the `learner`'s buffer is empty, they are zeros, which must not count.
        """
        filled = jnp.minimum(learner.state.offered, self.capacity)
        size = ctx.problem.batch_size
        slots = jax.random.randint(key, (size,), 0, jnp.maximum(filled, 1))
        stored = tree_row(learner.state.examples, slots)
        return ctx.augmented(as_batch(stored), key), stored

    def rehearsal(self, learner: Learner, key: jax.Array, ctx: Context) -> Rehearsal:
        """Draw a batch for `rehearsals` with `key`. Its weights are 0 while the `learner`'s buffer is empty."""
        sample_key, dropout_key = jax.random.split(key)
        batch, stored = self.sample(learner, sample_key, ctx)
        weight = jnp.where(learner.state.offered > 0, batch.weight, 0)
        return Rehearsal(batch.replace(weight=weight), dropout_key, stored)

    def replayed_loss(self, learner: Learner, key: jax.Array, ctx: Context, **weights: Params) -> jax.Array:
        """Return the objective's loss on a batch drawn with `key`. It is 0 while the `learner`'s buffer is empty.

        Any `weights` are passed on to `ctx.forward`.
        """
        rehearsal = self.rehearsal(learner, key, ctx)
        batch = rehearsal.batch
        # Batch norm needs examples that count, even while the buffer is empty.
        outputs = ctx.forward(batch.replace(weight=jnp.ones_like(batch.weight)), key=rehearsal.key, **weights)
        return outputs.mean(ctx.problem.objective.loss, batch)

    def _empty_buffer(self, capacity: int, ctx: Context) -> Buffer:
        shapes = jax.eval_shape(lambda: self.stored(ctx.problem.blank_batch(), ctx))
        examples = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape[1:]), leaf.dtype), shapes)
        if self.balanced:
            examples["lot"] = jnp.full(capacity, NO_EXAMPLE)
        return Buffer(examples, offered=jnp.zeros((), jnp.int32))

    def _add_to_buffer(self, buffer: Buffer, batch: Batch, ctx: Context) -> Buffer:
        """Return the `buffer` with those examples of the `batch` that have won a slot."""
        is_real = batch.weight > 0
        old = buffer.examples
        new = self.stored(batch, ctx)
        for stored, offered in zip(jax.tree.leaves(old["inputs"]), jax.tree.leaves(new["inputs"]), strict=True):
            if stored.shape[1:] != offered.shape[1:]:
                raise InputError(
                    f"{self.name} stores examples of shape {stored.shape[1:]}, not {offered.shape[1:]}: "
                    "pad all batches to one length"
                )
        if self.balanced:
            new["lot"] = jnp.where(is_real, jax.random.uniform(ctx.key, is_real.shape), NO_EXAMPLE)
            slots = ops.balanced_slots(class_of(old, ctx), old["lot"], class_of(new, ctx), new["lot"])
        else:
            slots = ops.reservoir_slots(ctx.key, buffer.offered, is_real, capacity=len(old["task"]))
        examples = jax.tree.map(lambda stored, offered: stored.at[slots].set(offered, mode="drop"), old, new)
        return Buffer(examples, buffer.offered + is_real.sum(dtype=jnp.int32))


def as_batch(examples: dict[str, Any]) -> Batch:
    """Return stored examples as a batch."""
    return Batch(examples["inputs"], examples["labels"], examples["task"], weight=jnp.ones(len(examples["task"])))


def head_of(task: jax.Array, ctx: Context) -> jax.Array:
    """Return the head that a `task` uses."""
    return task if ctx.problem.scenario == "task" else jnp.zeros_like(task)


def class_of(examples: dict[str, Any], ctx: Context) -> jax.Array:
    """Return a number for each example's class, which differs between the outputs of different heads."""
    return examples["labels"] + ctx.problem.outputs * head_of(examples["task"], ctx)


def check_classes(name: str, problem: Problem) -> None:
    if problem.objective != CLASSIFICATION:
        raise InputError(f"{name} needs classes, which this objective lacks. Use er, unbalanced")
