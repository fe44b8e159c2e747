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
from cl_jax.pretrained.decoder import Tokens
from cl_jax.pretrained.generation import unprompted
from cl_jax.pretrained.lora import SCALE, blank_fisher

ROWS = 8  # So many samples pass through the model at once.


class State(NamedTuple):
    """Both are stacked: first for the base model, and then for each task."""

    fisher: Params
    anchor: Params


class AdapterEWC(AdapterMethod):
    """EWC with the base model's Fisher, taken on its own samples.

    The penalty is `strength / 2 * sum F (W - W_anchor)^2` on the whole weights `W`, and so on the adapters' products. A
    Fisher of the factors would say nothing about the base model, since one of them starts at 0. `F` is stored as the
    outer product of its row and column sums over its total, as Adafactor stores its moments (Shazeer and Stern, 2018).

    Examples:
        >>> from cl_jax.methods.language import AdapterEWC
        >>> AdapterEWC(strength=10).name
        'ewc'
    """

    strength: float = setting(3000.0, "weight of the penalty", AT_LEAST_ZERO)
    batches: int = setting(8, "batches of samples, and of each task, that a Fisher is estimated on", COUNT)
    length: int = setting(48, "tokens of a sample", "[2, 4096]")
    online: bool = setting(True, "anchor every Fisher at the latest task's weights")

    name = "ewc"

    def init(self, learner: Learner, ctx: Context) -> Learner:
        adapters = learner.shared["body"]
        return learner.replace(state=tree_repeat(State(blank_fisher(adapters), adapters), ctx.problem.tasks + 1))

    def plan(self, task: int, problem: Problem) -> Plan:
        before = [Apply(self.protect_base)] if task == 0 else []
        return Plan(before, after=[Average(self.fisher, self.protect_task, batches=self.batches)])

    def protect_base(self, learner: Learner, ctx: Context) -> Learner:
        model, adapters, keys = language_model(ctx), learner.shared["body"], jax.random.split(ctx.key, self.batches + 1)
        ids, _ = unprompted(
            model, adapters, learner.stats, keys[0], self.batches * ROWS, min(self.length, model.sizes.context)
        )

        def fisher(part: tuple[jax.Array, jax.Array]) -> Params:
            return self.fisher(learner, text_batch(Tokens.whole(part[0]), part[0], ctx), replace(ctx, key=part[1]))

        each = jax.lax.map(fisher, (ids.reshape(self.batches, ROWS, -1), keys[1:]))
        mean = jax.tree.map(lambda margins: margins.mean(axis=0), each)
        return learner.replace(state=tree_set_row(learner.state, 0, State(mean, adapters)))

    def protect_task(self, learner: Learner, fisher: Params, ctx: Context) -> Learner:
        """With an anchor of its own, the base model's term would pull the weights back, and undo the ended task."""
        adapters = learner.shared["body"]
        learner = learner.replace(state=tree_set_row(learner.state, ctx.task + 1, State(fisher, adapters)))
        return learner.with_state(anchor=tree_repeat(adapters, ctx.problem.tasks + 1)) if self.online else learner

    def penalty(self, learner: Learner, ctx: Context) -> jax.Array:
        """A task that has not ended has a Fisher of 0, and the last place never belongs to one that has."""
        terms = [
            _distance(adapter, anchor[name], fisher[name])
            for fisher, anchor in (tree_row(learner.state, place) for place in range(ctx.problem.tasks))
            for name, adapter in learner.shared["body"].items()
        ]
        return self.strength / 2 * optax.tree.sum(terms)


def _distance(adapter: Params, anchor: Params, fisher: Params) -> jax.Array:
    """Return `sum F (W - W_anchor)^2` for each block, from matrices of twice the rank. `W` is never formed."""
    down = jnp.concatenate([adapter["down"] - anchor["down"], anchor["down"]], axis=2)
    up = jnp.concatenate([adapter["up"], adapter["up"] - anchor["up"]], axis=1)
    shares = fisher["inputs"] / fisher["inputs"].sum(axis=1, keepdims=True).clip(1e-30)
    by_inputs, by_outputs = down.mT @ (shares[..., None] * down), (up * fisher["outputs"][:, None]) @ up.mT
    return SCALE**2 * jnp.sum(by_inputs * by_outputs, axis=(1, 2))
