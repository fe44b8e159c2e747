"""Experience replay for texts, whose lengths differ from batch to batch."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.config.setting import setting
from cl_jax.core.values import Batch, Context, Learner, Rehearsal
from cl_jax.methods.replay.er import ER
from cl_jax.ops.trees import Params
from cl_jax.pretrained.blocks import PADDING
from cl_jax.pretrained.language_model import Tokens


class TextReplay(ER):
    """Replay of stored examples, which protects earlier tasks but not general text."""

    task_length: int = setting(64, "tokens of a stored example; longer ones are not stored", "[2, 4096]")
    task_rows: int = setting(2, "stored examples in each step", "[1, 256]")
    balanced: bool = False

    def stored(self, batch: Batch, ctx: Context) -> dict[str, Any]:
        """Pad or cut the texts to `task_length` tokens, so that all have one shape."""

        def fitted(tokens: jax.Array, filler: int) -> jax.Array:
            padded = jnp.pad(tokens, ((0, 0), (0, self.task_length)), constant_values=filler)
            return padded[:, : self.task_length]

        inputs = Tokens(fitted(batch.inputs.ids, PADDING), fitted(batch.inputs.places, 0))
        labels = fitted(batch.labels, PADDING)
        return super().stored(batch.replace(inputs=inputs, labels=labels), ctx)

    def offer(self, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        fits = jnp.sum(batch.inputs.ids != PADDING, axis=1) <= self.task_length
        return super().offer(learner, batch.replace(weight=batch.weight * fits), ctx)

    def rehearsals(self, learner: Learner, ctx: Context) -> list[Rehearsal]:
        if ctx.problem.tasks <= 1:  # While the state has a place for only one task, there is nothing to replay.
            return []
        return super().rehearsals(learner, ctx)

    def loss(self, learner: Learner, batch: Batch, outputs: Any, ctx: Context) -> Any:
        return super().loss(learner, batch, outputs, ctx) if outputs.rehearsed else 0.0

    def sample(self, learner: Learner, key: jax.Array, ctx: Context) -> tuple[Batch, Params]:
        """Draw `task_rows` examples. Every scored token of the buffer weighs the same, whichever are drawn."""
        smaller = replace(ctx.problem, batch_size=self.task_rows)
        batch, stored = super().sample(learner, key, replace(ctx, problem=smaller))
        filled = jnp.clip(learner.state.offered, 1, self.capacity)
        is_filled = jnp.arange(self.capacity) < filled
        is_scored = (learner.state.examples["labels"] >= 0) & is_filled[:, None]
        token_count = self.task_rows * is_scored.sum().clip(1) / filled
        return batch.replace(token_count=token_count), stored
