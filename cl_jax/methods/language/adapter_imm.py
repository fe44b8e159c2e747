"""Incremental Moment Matching (Lee et al., 2017) for adapters."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax.config.setting import COUNT, POSITIVE, setting
from cl_jax.core.stages import Apply, Average, Plan
from cl_jax.core.strategy import Role, Variant
from cl_jax.core.values import Context, Learner, Problem
from cl_jax.methods.language.base import AdapterMethod
from cl_jax.ops.trees import Params, tree_repeat, tree_set_row
from cl_jax.pretrained.lora import blank_fisher


class State(NamedTuple):
    """Both are stacked over the tasks."""

    adapters: Params
    fisher: Params


class AdapterIMM(AdapterMethod):
    """Each task trains on from the one before, and the weighted mean of their adapters' products predicts.

    A mean of the factors would not be the mean of the products. So the factors are set side by side, and the merged
    adapter's rank is the sum of the tasks' ranks. Mode-IMM weights each output unit by the Fisher of all its weights,
    which keeps that rank.

    Examples:
        >>> from cl_jax.methods.language import AdapterIMM
        >>> AdapterIMM(mode=True).name
        'imm'
    """

    decay: float = setting(1.0, "the mixing ratio of each task, relative to that of the next", POSITIVE)
    batches: int = setting(8, "batches that each task's Fisher is estimated on", COUNT)
    mode: bool = False

    name = "imm"
    variants: ClassVar = {
        "imm_mean": Variant("The mean of the tasks' adapters"),
        "imm_mode": Variant("The same, weighted by Fisher information", {"mode": True}),
    }
    claims = (Role.OLD_WEIGHTS,)

    def init(self, learner: Learner, ctx: Context) -> Learner:
        adapters = learner.shared["body"]
        return learner.replace(state=tree_repeat(State(adapters, blank_fisher(adapters)), ctx.problem.tasks))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(
            after=[Average(self.fisher, self.record, batches=self.batches) if self.mode else Apply(self.record_mean)]
        )

    def record_mean(self, learner: Learner, ctx: Context) -> Learner:
        return self.record(learner, optax.tree.ones_like(blank_fisher(learner.shared["body"])), ctx)

    def record(self, learner: Learner, fisher: Params, ctx: Context) -> Learner:
        return learner.replace(state=tree_set_row(learner.state, ctx.task, State(learner.shared["body"], fisher)))

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        age = ctx.task - jnp.arange(ctx.problem.tasks)
        ratios = jax.nn.softmax(age * jnp.log(self.decay), where=age >= 0)

        def merged(adapter: Params, fisher: Params) -> Params:
            weights = ratios[:, None, None] * (fisher["outputs"] + 1e-20)
            up = adapter["up"] * (weights / weights.sum(axis=0))[:, :, None]
            return {"down": jnp.concatenate(list(adapter["down"]), axis=2), "up": jnp.concatenate(list(up), axis=1)}

        body = {name: merged(own, learner.state.fisher[name]) for name, own in learner.state.adapters.items()}
        return learner.replace(shared={"body": body})
