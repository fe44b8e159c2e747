"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), and its online form (Schwarz et al., 2018)."""

from typing import NamedTuple

import jax
import optax

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.stages import Average, Plan
from cl_jax.core.strategy import Quadratic, Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.methods.regularization.fisher import BATCHES, LABELS, batch_fisher, check_likelihood
from cl_jax.ops.fisher import Labels
from cl_jax.ops.trees import Params


class EWCMemory(NamedTuple):
    """The penalties of all finished tasks, merged into one."""

    fisher: Params
    anchor: Params


class EWC(Strategy):
    """Elastic Weight Consolidation anchors important weights.

    The penalty is `strength / 2 * sum F (theta - anchor)^2` (Kirkpatrick et al., 2017; Dinu, 2019, eq. 3.5). F is the
    Fisher diagonal from each example's own gradient, so strengths that were tuned for squared batch gradients do not
    carry over. The tasks' penalties are merged into one, so memory does not grow with them.
    """

    strength: float = setting(100.0, "weight of the penalty", AT_LEAST_ZERO)
    labels: Labels = LABELS
    batches: int = BATCHES
    online: bool = setting(False, "decay the Fisher, and anchor at the latest weights")
    decay: float = setting(0.9, "online EWC's factor on the old Fisher", "[0, 1]")
    floor: float = setting(0.0, "share of each array's mean Fisher that is added to all of it", AT_LEAST_ZERO)
    pretrained_floor: float = setting(1.0, "the same for pretrained weights, in your own loop", AT_LEAST_ZERO)

    name = "ewc"
    acts_per_weight = True

    def check_problem(self, problem: Problem) -> None:
        check_likelihood(self.name, problem, self.labels)

    def init(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(state=EWCMemory(optax.tree.zeros_like(learner.shared), learner.shared))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Average(self.fisher, self.consolidate, batches=self.batches)])

    def plan_protection(self, problem: Problem) -> Plan:
        return Plan(after=[Average(self.fisher, self.protect, batches=self.batches)])

    def quadratics(self, learner: Learner, ctx: Context) -> list[Quadratic]:
        stiffness = optax.tree.scale(self.strength, learner.state.fisher)
        return [Quadratic(stiffness, learner.state.anchor)]

    def fisher(self, learner: Learner, batch: Batch, ctx: Context) -> Params:
        return batch_fisher(learner, batch, ctx, self.labels)

    def consolidate(self, learner: Learner, fisher: Params, ctx: Context) -> Learner:
        """Add the finished task's `fisher` to the penalty."""
        return self._add(learner, fisher, self.floor)

    def protect(self, learner: Learner, fisher: Params, ctx: Context) -> Learner:
        """Add the `fisher` of pretrained weights to the penalty."""
        return self._add(learner, fisher, self.pretrained_floor)

    def _add(self, learner: Learner, fisher: Params, floor: float) -> Learner:
        # The weights around a dead unit have no Fisher information, and would be free to bring it to life.
        fisher = jax.tree.map(lambda values: values + floor * values.mean(), fisher)
        old = learner.state
        if self.online:
            total = optax.tree.add(optax.tree.scale(self.decay, old.fisher), fisher)
            anchor = learner.shared
        else:
            total, anchor = ops.ewc_merge(old.fisher, old.anchor, fisher, learner.shared)
        return learner.replace(state=EWCMemory(total, anchor))
