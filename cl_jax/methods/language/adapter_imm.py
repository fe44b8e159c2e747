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


class AdapterIMMState(NamedTuple):
    """Each task's adapters and their Fisher, in stacks."""

    adapters: Params
    fisher: Params


class AdapterIMM(AdapterMethod):
    """Each task trains on from the one before, and the weighted mean of their adapters' products predicts.

    A mean of the factors would not be the mean of the products. So the factors are set side by side, and the merged
    adapter's rank is the sum of the tasks' ranks. Mode-IMM weights each output unit by the Fisher of all its weights,
    which keeps that rank.
    """

    decay: float = setting(1.0, "the mixing ratio of each task, relative to that of the next", POSITIVE)
    batches: int = setting(8, "batches that each task's Fisher is estimated on", COUNT)
    mode: bool = False  # If true, the merge is weighted by the Fisher information.

    name = "imm"
    variants: ClassVar = {
        "imm_mean": Variant("The mean of the tasks' adapters"),
        "imm_mode": Variant("The same, weighted by Fisher information", {"mode": True}),
    }
    claims = (Role.OLD_WEIGHTS,)

    def init(self, learner: Learner, ctx: Context) -> Learner:
        adapters = learner.shared["body"]
        blank = AdapterIMMState(adapters, blank_fisher(adapters))
        return learner.replace(state=tree_repeat(blank, ctx.problem.tasks))

    def plan(self, task: int, problem: Problem) -> Plan:
        record = Average(self.fisher, self.record, batches=self.batches) if self.mode else Apply(self.record_mean)
        return Plan(after=[record])

    def record_mean(self, learner: Learner, ctx: Context) -> Learner:
        """Store the finished task's adapters with a Fisher of 1, which makes the merge a plain mean."""
        fisher = optax.tree.ones_like(blank_fisher(learner.shared["body"]))
        return self.record(learner, fisher, ctx)

    def record(self, learner: Learner, fisher: Params, ctx: Context) -> Learner:
        row = AdapterIMMState(learner.shared["body"], fisher)
        return learner.replace(state=tree_set_row(learner.state, ctx.task, row))

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        age = ctx.task - jnp.arange(ctx.problem.tasks)
        ratios = jax.nn.softmax(age * jnp.log(self.decay), where=age >= 0)

        def merged(adapters: Params, fisher: Params) -> Params:
            """Join one layer's adapters of all tasks, with each output unit weighted by the tasks' shares in it."""
            weights = ratios[:, None, None] * (fisher["outputs"] + 1e-20)
            shares = weights / weights.sum(axis=0)
            downs = list(adapters["down"])
            ups = list(adapters["up"] * shares[:, :, None])
            return {"down": jnp.concatenate(downs, axis=2), "up": jnp.concatenate(ups, axis=1)}

        state = learner.state
        body = {name: merged(adapters, state.fisher[name]) for name, adapters in state.adapters.items()}
        return learner.replace(shared={"body": body})
