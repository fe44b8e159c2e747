"""Elastic Weight Consolidation (Kirkpatrick et al., 2017) for adapters, with the base model as the first task."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax.config.setting import AT_LEAST_ZERO, COUNT, setting
from cl_jax.core.stages import Apply, Average, Plan
from cl_jax.core.values import Context, Learner, Problem
from cl_jax.methods.language.base import AdapterMethod, language_model, text_batch
from cl_jax.ops.trees import Params, tree_repeat, tree_row, tree_set_row
from cl_jax.pretrained.generation import after_opening, general_samples
from cl_jax.pretrained.lora import SCALE, blank_fisher

SAMPLES_PER_BATCH = 8


class AdapterEWCState(NamedTuple):
    """Stacks of Fishers and of the adapters that they anchor: first for the base model, and then for each task."""

    fisher: Params
    anchor: Params


class AdapterEWC(AdapterMethod):
    """EWC with the base model's Fisher, taken on its own samples.

    The penalty is `strength / 2 * sum F (W - W_anchor)^2` on the whole weights `W`, and so on the adapters' products. A
    Fisher of the factors would say nothing about the base model, since one of them starts at 0. `F` is stored as the
    outer product of its row and column sums over its total, as Adafactor stores its moments (Shazeer and Stern, 2018).
    """

    strength: float = setting(3000.0, "weight of the penalty", AT_LEAST_ZERO)
    batches: int = setting(8, "batches of samples, and of each task, that a Fisher is estimated on", COUNT)
    length: int = setting(48, "tokens of a sample", "[2, 4096]")
    online: bool = setting(True, "anchor every Fisher at the latest task's weights")

    name = "ewc"

    def init(self, learner: Learner, ctx: Context) -> Learner:
        adapters = learner.shared["body"]
        blank = AdapterEWCState(blank_fisher(adapters), adapters)
        return learner.replace(state=tree_repeat(blank, ctx.problem.tasks + 1))

    def plan(self, task: int, problem: Problem) -> Plan:
        before = [Apply(self.protect_base)] if task == 0 else []
        return Plan(before=before, after=[Average(self.fisher, self.protect_task, batches=self.batches)])

    def protect_base(self, learner: Learner, ctx: Context) -> Learner:
        """Take the base model's Fisher on texts that it samples, and store it in the first row."""
        model = language_model(ctx)
        adapters = learner.shared["body"]
        keys = jax.random.split(ctx.key, self.batches + 1)
        count = self.batches * SAMPLES_PER_BATCH
        ids, _ = general_samples(model, learner.stats, keys[0], count, model.fitting_length(self.length))

        def batch_fisher(ids_and_key: tuple[jax.Array, jax.Array]) -> Params:
            ids, key = ids_and_key
            batch = text_batch(ids, ids, ctx).replace(inputs=after_opening(model, ids))
            return self.fisher(learner, batch, replace(ctx, key=key))

        fishers = jax.lax.map(batch_fisher, (ids.reshape(self.batches, SAMPLES_PER_BATCH, -1), keys[1:]))
        fisher = jax.tree.map(lambda margins: margins.mean(axis=0), fishers)
        return learner.replace(state=tree_set_row(learner.state, 0, AdapterEWCState(fisher, adapters)))

    def protect_task(self, learner: Learner, fisher: Params, ctx: Context) -> Learner:
        """Store the finished task's `fisher` and adapters."""
        adapters = learner.shared["body"]
        state = tree_set_row(learner.state, ctx.task + 1, AdapterEWCState(fisher, adapters))
        if self.online:
            # With an anchor of its own, the base model's term would pull the weights back, and undo the task.
            state = state._replace(anchor=tree_repeat(adapters, ctx.problem.tasks + 1))
        return learner.replace(state=state)

    def penalty(self, learner: Learner, ctx: Context) -> jax.Array:
        terms = []
        # A task that has not ended has a Fisher of 0, and the last row never belongs to one that has.
        for row in range(ctx.problem.tasks):
            fisher, anchor = tree_row(learner.state, row)
            for name, adapter in learner.shared["body"].items():
                terms.append(_weighted_distance(adapter, anchor[name], fisher[name]))
        return self.strength / 2 * optax.tree.sum(terms)


def _weighted_distance(adapter: Params, anchor: Params, fisher: Params) -> jax.Array:
    """Return `sum F (W - W_anchor)^2` for each block, from matrices of twice the rank. `W` is never formed."""
    # The product of these two is the difference between the adapter's product and the anchor's.
    down = jnp.concatenate([adapter["down"] - anchor["down"], anchor["down"]], axis=2)
    up = jnp.concatenate([adapter["up"], adapter["up"] - anchor["up"]], axis=1)
    input_shares = fisher["inputs"] / fisher["inputs"].sum(axis=1, keepdims=True).clip(1e-30)
    by_inputs = down.mT @ (input_shares[..., None] * down)
    by_outputs = (up * fisher["outputs"][:, None]) @ up.mT
    return SCALE**2 * jnp.sum(by_inputs * by_outputs, axis=(1, 2))
