"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), and its online form (Schwarz et al., 2018)."""

from typing import NamedTuple

import optax

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.stages import Average, Plan
from cl_jax.core.strategy import Quadratic, Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.methods.regularization.fisher import BATCHES, LABELS, batch_fisher, check_likelihood
from cl_jax.ops.fisher import Labels
from cl_jax.ops.trees import Params


class State(NamedTuple):
    fisher: Params
    anchor: Params


class EWC(Strategy):
    """Elastic Weight Consolidation."""

    strength: float = setting(100.0, "weight of the penalty", AT_LEAST_ZERO)
    labels: Labels = LABELS
    batches: int = BATCHES
    online: bool = setting(False, "decay the Fisher, and anchor at the latest weights")
    decay: float = setting(0.9, "online EWC's factor on the old Fisher", "[0, 1]")

    name = "ewc"
    acts_per_weight = True

    def check_problem(self, problem: Problem) -> None:
        check_likelihood(self.name, problem)

    def init(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(state=State(optax.tree.zeros_like(learner.shared), learner.shared))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Average(self.fisher, self.consolidate, batches=self.batches)])

    def quadratics(self, learner: Learner, ctx: Context) -> list[Quadratic]:
        return [Quadratic(optax.tree.scale(self.strength, learner.state.fisher), learner.state.anchor)]

    def fisher(self, learner: Learner, batch: Batch, ctx: Context) -> Params:
        return batch_fisher(learner, batch, ctx, self.labels)

    def consolidate(self, learner: Learner, fisher: Params, ctx: Context) -> Learner:
        if self.online:
            return learner.replace(
                state=State(optax.tree.add(optax.tree.scale(self.decay, learner.state.fisher), fisher), learner.shared)
            )
        return learner.replace(
            state=State(*ops.ewc_merge(learner.state.fisher, learner.state.anchor, fisher, learner.shared))
        )
