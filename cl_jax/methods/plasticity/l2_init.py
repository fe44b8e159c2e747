"""L2 Init (Kumar et al., 2023): a pull towards the initial weights, which could learn well."""

import optax

from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.strategy import Quadratic, Strategy
from cl_jax.core.values import Context, Learner


class L2Init(Strategy):
    """L2 Init pulls the weights towards their first values.

    The penalty is `strength / 2 * sum (theta - theta_0)^2`, so the gradient gains `strength` times the distance (Kumar
    et al., 2023).
    """

    strength: float = setting(0.01, "weight of the penalty", AT_LEAST_ZERO)

    name = "l2_init"
    title = "L2 Init"
    keeps_tasks = False
    takes_streams = True
    acts_per_weight = True

    @property
    def anchors_weights(self) -> bool:
        """False, because the pull protects no task, and so batch norm's statistics may move."""
        return False

    def init(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(state=learner.shared)

    def quadratics(self, learner: Learner, ctx: Context) -> list[Quadratic]:
        stiffness = optax.tree.full_like(learner.shared, self.strength)
        return [Quadratic(stiffness, anchor=learner.state)]
