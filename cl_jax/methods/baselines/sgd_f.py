"""SGD-F: after the first task, only the head learns."""

from cl_jax.core.stages import Fit, Plan
from cl_jax.core.strategy import Role, Strategy
from cl_jax.core.values import Problem


class FrozenBody(Strategy):
    """Only the head learns after the first task."""

    name = "sgd_f"
    claims = (Role.OLD_WEIGHTS,)

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(fit=[Fit(freeze_body=task > 0)])
