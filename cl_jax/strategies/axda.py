"""Self-predicting XdA (Dinu, 2019, section 5.5): it trains like XdA, and at test time picks its own context."""

import dataclasses
from dataclasses import replace

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem, View
from cl_jax.ops.gating import Metric
from cl_jax.strategies.xda import XdA


class AXdA(XdA):
    metric: Metric = "abs"
    compare: bool = False
    per_example: bool = False  # otherwise, where the task is known: one context a batch, and the true task's head

    @property
    def needs_task(self) -> bool:
        return False

    @property
    def has_contexts(self) -> bool:
        return True

    def view(self, view: View, me: Learner, batch: Batch, ctx: Context) -> View:
        if ctx.mode != "predict":
            return super().view(view, me, batch, ctx)
        per_example = self.per_example or ctx.problem.scenario != "task"
        seen = jnp.arange(ctx.problem.tasks) <= ctx.task
        scores = []

        def activate(site: int, z: jax.Array) -> tuple[jax.Array, jax.Array]:
            h = self.normalise(z)
            nearness = ops.context_scores(h if per_example else batch.mean(h)[None], me.state.mu[site], self.metric)
            scores.append(jnp.broadcast_to(jnp.where(seen, nearness, -jnp.inf), (h.shape[0], len(seen))))
            return self.gate(h, me.state.phi[site][scores[-1].argmax(-1)]), h

        def route(notes: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
            layers = jnp.stack(scores)
            return layers.argmax(-1), layers.sum(0).argmax(-1) if per_example else batch.task

        return replace(view, activate=activate, route=route)

    def readouts(self, problem: Problem) -> dict[str, Strategy]:
        task_known = problem.scenario == "task"
        readouts: dict[str, Strategy] = {"per_example": replace(self, per_example=True)} if task_known else {}
        if self.compare and task_known:
            readouts["task_given"] = XdA(**{field.name: getattr(self, field.name) for field in dataclasses.fields(XdA)})
        if self.compare:
            others: list[Metric] = ["abs", "cos", "mse"]
            others.remove(self.metric)
            readouts |= {f"{metric}_per_example": replace(self, metric=metric, per_example=True) for metric in others}
            readouts |= {metric: replace(self, metric=metric) for metric in others if task_known}
        return readouts
