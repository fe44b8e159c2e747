"""Experience replay for texts, whose lengths differ from batch to batch."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.config.setting import setting
from cl_jax.core.values import Batch, Context, Learner
from cl_jax.methods.replay.er import ER
from cl_jax.ops.trees import Params
from cl_jax.pretrained.decoder import PADDING, Tokens


class TextReplay(ER):
    """Replay of stored examples, which protects earlier tasks but not general text.

    Examples:
        >>> from cl_jax.methods.language import TextReplay
        >>> TextReplay(capacity=100).name
        'er'
    """

    task_length: int = setting(64, "tokens of a stored example; longer ones are not stored", "[2, 4096]")
    task_rows: int = setting(2, "stored examples in each step", "[1, 256]")
    balanced: bool = False

    def stored(self, batch: Batch, ctx: Context) -> dict[str, Any]:
        def fitted(x: jax.Array, filler: int) -> jax.Array:
            return jnp.pad(x, ((0, 0), (0, self.task_length)), constant_values=filler)[:, : self.task_length]

        inputs = Tokens(fitted(batch.inputs.ids, PADDING), fitted(batch.inputs.places, 0))
        return super().stored(batch.replace(inputs=inputs, labels=fitted(batch.labels, PADDING)), ctx)

    def offer(self, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        fits = jnp.sum(batch.inputs.ids != PADDING, axis=1) <= self.task_length
        return super().offer(learner, batch.replace(weight=batch.weight * fits), ctx)

    def rehearsals(self, learner: Learner, ctx: Context) -> Any:
        """While the state has a place for only one task, there is nothing to replay."""
        return super().rehearsals(learner, ctx) if ctx.problem.tasks > 1 else []

    def loss(self, learner: Learner, batch: Batch, outputs: Any, ctx: Context) -> Any:
        return super().loss(learner, batch, outputs, ctx) if outputs.rehearsed else 0.0

    def sample(self, learner: Learner, key: jax.Array, ctx: Context) -> tuple[Batch, Params]:
        """Draw `task_rows` examples. Every scored token of the buffer weighs the same, whichever are drawn."""
        batch, stored = super().sample(
            learner, key, replace(ctx, problem=replace(ctx.problem, batch_size=self.task_rows))
        )
        filled = jnp.clip(learner.state.offered, 1, self.capacity)
        is_scored = (learner.state.examples["labels"] >= 0) & (jnp.arange(self.capacity) < filled)[:, None]
        return batch.replace(token_count=self.task_rows * is_scored.sum().clip(1) / filled), stored
