"""Joint training: a new network on all tasks so far. It is the forgetting ratio's reference."""

from cl_jax.core.stages import Apply, Fit, Plan
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Context, Learner, Problem


class Joint(Strategy):
    """Joint training retrains on all tasks so far.

    After each task, a new network learns from the data of all tasks at once. It cannot forget, so the other methods are
    measured against it (Dinu, 2019, eq. 4.1).
    """

    name = "joint"
    cannot_protect = "it starts again for every task"
    uses_old_heads = True
    runs_alone = "it retrains on all tasks, so there is nothing to protect"

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(fit=[Apply(self.restart), Fit(all_tasks=True)])

    def restart(self, learner: Learner, ctx: Context) -> Learner:
        """Return to the weights that the run began with."""
        return ctx.initial(0).replace(own=learner.own, state=learner.state)
