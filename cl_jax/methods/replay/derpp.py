"""Dark Experience Replay++ (Buzzega et al., 2020): replays the logits of stored examples as well as their labels."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.strategy import Step
from cl_jax.core.values import Batch, Context, Learner, Outputs, Rehearsal
from cl_jax.methods.replay.buffer import Replay


class DERPP(Replay):
    """DER++ replays stored logits as well as labels.

    The loss gains `alpha` times the mean squared error to the stored logits of one replayed batch, and `beta` times the
    objective's loss on a second (Buzzega et al., 2020).
    """

    alpha: float = setting(0.1, "weight of the stored logits", AT_LEAST_ZERO)
    beta: float = setting(0.5, "weight of the stored labels", AT_LEAST_ZERO)

    name = "derpp"
    title = "DER++"
    takes_positions = False
    needs_heads = True

    def stored(self, batch: Batch, ctx: Context) -> dict[str, Any]:
        logits = ctx.forward(batch).logits
        known = logits > jnp.finfo(logits.dtype).min  # Classes that come later have no logit yet.
        return super().stored(batch, ctx) | {"logits": jnp.where(known, logits, 0), "known": known}

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        """In a stream, store the logits that the step has just computed, in place of running the network again."""
        return super().observe(learner, step, replace(ctx, forward=lambda batch: step.outputs))

    def rehearsals(self, learner: Learner, ctx: Context) -> list[Rehearsal]:
        sample_key, dropout_key, label_key = jax.random.split(ctx.key, 3)
        for_labels = self.rehearsal(learner, label_key, ctx)
        batch, stored = self.sample(learner, sample_key, ctx)
        for_logits = Rehearsal(batch.replace(weight=for_labels.batch.weight), dropout_key, stored)
        return [for_logits, for_labels]

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        for_logits, for_labels = outputs.rehearsed
        stored = for_logits.stored
        distances = ops.logit_distance(for_logits.outputs.logits, stored["logits"], stored["known"])
        return self.alpha * for_logits.batch.mean(distances) + self.beta * for_labels.loss(ctx)
