"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), and its online form (Schwarz et al., 2018)."""

from typing import NamedTuple

import optax

from cl_jax import ops
from cl_jax.core.stages import Average, Plan
from cl_jax.core.strategy import Growing, Quadratic
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.files import stored_as
from cl_jax.ops.fisher import Labels
from cl_jax.ops.trees import Params
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import AT_LEAST_ZERO
from cl_jax.strategies.fisher import BATCHES, LABELS, batch_fisher, check_likelihood


@stored_as("fisher", "anchor")
class State(NamedTuple):
    fisher: Params
    anchor: Params


class EWC(Growing):
    strength: float = setting(100.0, "weight of the penalty", AT_LEAST_ZERO)
    labels: Labels = LABELS
    batches: int = BATCHES
    online: bool = setting(False, "decay the Fisher, and anchor at the latest weights")
    decay: float = setting(0.9, "online EWC's factor on the old Fisher", "[0, 1]")

    name = "ewc"
    summary = "Elastic Weight Consolidation"
    affix = "stem"
    acts_per_weight = True

    def check_problem(self, problem: Problem) -> None:
        check_likelihood(self.name, problem)

    def init(self, me: Learner, ctx: Context) -> Learner:
        return me.replace(state=State(optax.tree.zeros_like(me.shared), me.shared))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Average(self.fisher, self.consolidate, batches=self.batches)])

    def quadratics(self, me: Learner, ctx: Context) -> list[Quadratic]:
        return [Quadratic(optax.tree.scale(self.strength, me.state.fisher), me.state.anchor)]

    def fisher(self, me: Learner, batch: Batch, ctx: Context) -> Params:
        return batch_fisher(me, batch, ctx, self.labels)

    def consolidate(self, me: Learner, fisher: Params, ctx: Context) -> Learner:
        if self.online:
            return me.replace(
                state=State(optax.tree.add(optax.tree.scale(self.decay, me.state.fisher), fisher), me.shared)
            )
        return me.replace(state=State(*ops.ewc_merge(me.state.fisher, me.state.anchor, fisher, me.shared)))
