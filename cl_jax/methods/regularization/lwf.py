"""Learning without Forgetting (Li and Hoiem, 2017): on new data, the old heads keep the old network's answers."""

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, POSITIVE, setting
from cl_jax.core.stages import Apply, Fit, Plan
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem
from cl_jax.errors import InputError
from cl_jax.ops.trees import Params, Scalar


class LwF(Strategy):
    """Learning without Forgetting distils the old network.

    First the new head trains alone. Then all weights train, and `ops.distillation_loss` keeps the old heads' answers to
    the new examples near the old network's (Li and Hoiem, 2017; Dinu, 2019, eq. 3.9 to 3.13).

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.LwF(temperature=4.0)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10, epochs=8)
    """

    strength: float = setting(1.0, "weight of the distillation", AT_LEAST_ZERO)
    temperature: float = setting(2.0, "temperature that softens both predictions", POSITIVE)
    weight_decay: float = setting(5e-4, "weight decay on the body", AT_LEAST_ZERO)
    warm_up: float = setting(0.25, "share of the epochs for the new head alone", "[0, 1]")
    as_replay: bool = setting(False, "in a shared head, distil once per old task, with a target of 0 for new classes")

    name = "lwf"
    uses_old_heads = True

    def check_problem(self, problem: Problem) -> None:
        if problem.objective.likelihood != "categorical":
            raise InputError("lwf distils the probabilities of classes, which this objective lacks. Use lfl or derpp")

    def init(self, learner: Learner, ctx: Context) -> Learner:
        return self.remember(learner, ctx)

    def plan(self, task: int, problem: Problem) -> Plan:
        has_new_head = task > 0 and problem.scenario != "domain" and problem.outputs
        warm_up = [Fit("warm_up", self.warm_up, freeze_body=True)] if has_new_head and self.warm_up else []
        return Plan(before=warm_up, after=[Apply(self.remember)])

    def remember(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(state={"shared": learner.shared, "heads": learner.heads, "stats": learner.stats})

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> Scalar:
        if ctx.stage == "warm_up":
            return 0.0
        if not ctx.problem.outputs:
            return self.strength * (ctx.task > 0) * self._on_own_outputs(learner, batch, outputs, ctx)
        if ctx.problem.gated:
            return self.strength * self._in_each_context(learner, batch, ctx)
        old_logits = Learner(**learner.state).all_logits(ctx.forward(batch, mode="measure", **learner.state).features)
        old_classes = ctx.outputs_through(ctx.task - 1)[:, None]
        weight: Scalar = self.strength
        among = None
        if self.as_replay and ctx.problem.scenario != "task":  # Separate heads already give each old task a term.
            among, weight = ctx.outputs_through(ctx.task)[:, None], self.strength * ctx.task
        logits = learner.all_logits(outputs.features)
        per_head = ops.distillation_loss(logits, old_logits, old_classes, self.temperature, among=among)
        return weight * batch.mean(per_head.sum(axis=0))

    def _on_own_outputs(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        """A model's own output layer serves all tasks, so all of it is distilled, at each token that is scored."""
        old = ctx.forward(batch, mode="measure", **learner.state).logits
        return outputs.mean(
            lambda logits, _: ops.distillation_loss(logits, old, jnp.array(True), self.temperature), batch
        )

    def _in_each_context(self, learner: Learner, batch: Batch, ctx: Context) -> jax.Array:
        """An old head reads features that its own task's gates made, so each takes a pass of both networks."""
        among = ctx.outputs_through(ctx.task)[0] if self.as_replay and ctx.problem.scenario != "task" else None

        def distilled(task: jax.Array) -> jax.Array:
            theirs = batch.replace(task=task)
            logits, old_logits = ctx.forward(theirs).logits, ctx.forward(theirs, mode="measure", **learner.state).logits
            losses = ops.distillation_loss(logits, old_logits, ctx.classes[task], self.temperature, among=among)
            return batch.mean(losses)

        def if_old(task: jax.Array) -> jax.Array:
            return jax.lax.cond(task < ctx.task, distilled, lambda task: 0.0, task)

        return jax.lax.map(jax.checkpoint(if_old), jnp.arange(ctx.problem.tasks)).sum()

    def penalty(self, learner: Learner, ctx: Context) -> jax.Array:
        return self.weight_decay / 2 * optax.tree.norm(learner.shared["body"], squared=True)

    def plasticity(self, learner: Learner, ctx: Context) -> Params | None:
        if ctx.stage == "warm_up" and "head" in learner.shared:
            return {"body": 0, "head": ~ctx.outputs_through(ctx.task - 1)[0]}
        return None
