"""Joint training: a new network on all tasks so far. It is the forgetting ratio's reference."""

from cl_jax.core.stages import Apply, Fit, Plan
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Context, Learner, Problem


class Joint(Strategy):
    """Joint training retrains on all tasks so far.

    After each task, a new network learns from the data of all tasks at once. It cannot forget, so the other methods are
    measured against it (Dinu, 2019, eq. 4.1).

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.Joint()
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10)
    """

    name = "joint"
    uses_old_heads = True
    runs_alone = "it retrains on all tasks, so there is nothing to protect"

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(fit=[Apply(self.restart), Fit(all_tasks=True)])

    def restart(self, learner: Learner, ctx: Context) -> Learner:
        return ctx.initial(0).replace(own=learner.own, state=learner.state)
