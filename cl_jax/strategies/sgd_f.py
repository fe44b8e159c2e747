"""SGD-F: after the first task, only the head learns."""

from cl_jax.core.stages import Fit, Plan
from cl_jax.core.strategy import Growing
from cl_jax.core.values import Problem


class FrozenBody(Growing):
    name = "sgd_f"
    summary = "only the head learns after the first task"
    claims = ("how old weights are kept",)

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(fit=[Fit(freeze_body=task > 0)])
