"""SGD-F: after the first task, only the head learns."""

from cl_jax.core.stages import Fit, Plan
from cl_jax.core.strategy import Role, Strategy
from cl_jax.core.values import Problem


class FrozenBody(Strategy):
    """FrozenBody trains only the head after the first task.

    With a head for each task it cannot forget, but later tasks must make do with the first one's features.
    """

    name = "sgd_f"
    title = "SGD-F"
    needs_heads = True
    claims = (Role.OLD_WEIGHTS,)

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(fit=[Fit(freeze_body=task > 0)])
