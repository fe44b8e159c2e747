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
        """Store the network as the old one for the next task."""
        return learner.replace(state={"shared": learner.shared, "heads": learner.heads, "stats": learner.stats})

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> Scalar:
        if ctx.stage == "warm_up":
            return 0.0
        if not ctx.problem.outputs:
            return jnp.where(ctx.task > 0, self.strength, 0) * self._distil_output_layer(learner, batch, outputs, ctx)
        if ctx.problem.gated:
            return self.strength * self._distil_each_context(learner, batch, ctx)
        weight = self.strength * ctx.task if self._acts_as_replay(ctx) else self.strength
        return weight * self._distil_heads(learner, batch, outputs, ctx)

    def penalty(self, learner: Learner, ctx: Context) -> jax.Array:
        return self.weight_decay / 2 * optax.tree.norm(learner.shared["body"], squared=True)

    def plasticity(self, learner: Learner, ctx: Context) -> Params | None:
        """During the warm-up of a shared head, let only its new outputs learn."""
        if ctx.stage == "warm_up" and "head" in learner.shared:
            return {"body": 0, "head": ~ctx.outputs_through(ctx.task - 1)[0]}
        return None

    def _acts_as_replay(self, ctx: Context) -> bool:
        """Return whether `as_replay` applies. Separate heads already give each old task a term."""
        return self.as_replay and ctx.problem.scenario != "task"

    def _distil_heads(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        """Distil the old classes of all heads, which read the same features."""
        old_features = ctx.forward(batch, mode="measure", **learner.state).features
        # With a head at each position, the positions of all examples lie in one list.
        old_logits = Learner(**learner.state).all_logits(old_features.reshape(-1, old_features.shape[-1]))
        old_classes = ctx.outputs_through(ctx.task - 1)[:, None]
        among = ctx.outputs_through(ctx.task)[:, None] if self._acts_as_replay(ctx) else None
        logits = learner.all_logits(outputs.features.reshape(-1, outputs.features.shape[-1]))
        per_head = ops.distillation_loss(logits, old_logits, old_classes, self.temperature, among=among)
        return batch.mean(per_head.sum(axis=0).reshape(len(batch.weight), -1)).mean()

    def _distil_output_layer(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        """Distil all of a model's own output layer, which serves every task, at each token that is scored."""
        old_logits = ctx.forward(batch, mode="measure", **learner.state).logits

        def distillation(logits: jax.Array, labels: jax.Array) -> jax.Array:
            return ops.distillation_loss(logits, old_logits, jnp.array(True), self.temperature)

        return outputs.mean(distillation, batch)

    def _distil_each_context(self, learner: Learner, batch: Batch, ctx: Context) -> jax.Array:
        """Distil each old task in a pass of both networks, because its head reads features that its own gates made."""
        among = ctx.outputs_through(ctx.task)[0] if self._acts_as_replay(ctx) else None

        def distil(task: jax.Array) -> jax.Array:
            task_batch = batch.replace(task=task)
            logits = ctx.forward(task_batch).logits
            old_logits = ctx.forward(task_batch, mode="measure", **learner.state).logits
            losses = ops.distillation_loss(logits, old_logits, ctx.classes[task], self.temperature, among=among)
            return batch.mean(losses).mean()

        def distil_if_old(task: jax.Array) -> jax.Array:
            return jax.lax.cond(task < ctx.task, distil, lambda task: 0.0, task)

        return jax.lax.map(jax.checkpoint(distil_if_old), jnp.arange(ctx.problem.tasks)).sum()
