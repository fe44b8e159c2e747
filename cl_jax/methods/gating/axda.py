"""Self-predicting XdA (Dinu, 2019, section 5.5): it trains like XdA, and at test time picks its own context."""

import dataclasses
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.config.setting import setting
from cl_jax.core.extensions import TaskFinder
from cl_jax.core.strategy import Strategy, Variant
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, View
from cl_jax.methods.gating.xda import XdA
from cl_jax.ops.gating import Metric, has_steps


class Note(NamedTuple):
    normalised: jax.Array
    scores: jax.Array  # These are `[examples, contexts]`. A sequence has those of its last step.


class AXdA(XdA, TaskFinder):
    """This form of XdA infers the task when it predicts.

    It trains like `XdA`. At test time, each layer takes the thresholds of the task whose mean mu is nearest to its
    activations, as `ops.context_scores` measures it (Dinu, 2019, eq. 5.11, 5.12). A step of a sequence is judged by the
    steps up to it.

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.AXdA(metric="cos")
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10)
    """

    compare: bool = setting(False, "also evaluate the other two metrics, and with the task given", key="axda.compare")
    metric: Metric = "abs"
    per_example: bool = False  # If false, and the task is known, a batch gets one context and the true task's head.

    needs_heads = True
    variants: ClassVar = {
        "axda": Variant("XdA infers the task by absolute difference", {"metric": "abs"}, ("cos_axda", "xda")),
        "cos_axda": Variant("XdA infers the task by cosine similarity", {"metric": "cos"}, ("cos_axda", "xda")),
        "mse_axda": Variant("XdA infers the task by squared error", {"metric": "mse"}, ("cos_axda", "xda")),
    }

    @property
    def needs_task(self) -> bool:
        return False

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        if ctx.mode != "predict":
            return super().view(view, learner, batch, ctx)
        per_example = self.per_example or ctx.problem.scenario != "task"
        seen = jnp.arange(ctx.problem.tasks) <= ctx.task

        def activate(site: int, z: jax.Array) -> tuple[jax.Array, Note]:
            h = self.normalise(z)
            compared = h if per_example else batch.mean(h)[None]
            nearness = self._nearness(compared, learner.state.mu[site])
            scores = jnp.broadcast_to(jnp.where(seen, nearness, -jnp.inf), (h.shape[0], *nearness.shape[1:]))
            phi = learner.state.phi[site][scores.argmax(-1)]
            if has_steps(h.ndim, self.per_step):
                return self.gate(h, phi[:, :, 0]), Note(h, scores[:, -1])
            return self.gate(h, phi), Note(h, scores)

        def route(notes: list[Note]) -> tuple[jax.Array, jax.Array]:
            layers = jnp.stack([note.scores for note in notes])
            return layers.argmax(-1), layers.sum(0).argmax(-1) if per_example else batch.task

        return replace(view, activate=activate, route=route)

    def _nearness(self, h: jax.Array, mus: jax.Array) -> jax.Array:
        """Score the contexts: `[examples, contexts]`, or for a sequence `[examples, steps, contexts]`."""
        if not has_steps(h.ndim, self.per_step):
            return ops.context_scores(h, mus, self.metric)
        steps_so_far = jnp.expand_dims(1 + jnp.arange(h.shape[1]), range(1, h.ndim - 1))
        running_means = h.cumsum(axis=1) / steps_so_far
        scores = ops.context_scores(running_means.reshape(-1, *h.shape[2:]), mus, self.metric)
        return scores.reshape(*h.shape[:2], len(mus))

    def describe(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        return super().describe(learner, batch, outputs.replace(notes=[note.normalised for note in outputs.notes]), ctx)

    def for_serving(self, task_given: bool) -> Strategy:
        if task_given:
            return XdA(**{field.name: getattr(self, field.name) for field in dataclasses.fields(XdA)})
        return replace(self, per_example=True)

    def readouts(self, problem: Problem) -> dict[str, Strategy]:
        task_known = problem.scenario == "task"
        readouts: dict[str, Strategy] = {"per_example": replace(self, per_example=True)} if task_known else {}
        if self.compare and task_known:
            readouts["task_given"] = self.for_serving(task_given=True)
        if self.compare:
            others: list[Metric] = ["abs", "cos", "mse"]
            others.remove(self.metric)
            readouts |= {f"{metric}_per_example": replace(self, metric=metric, per_example=True) for metric in others}
            readouts |= {metric: replace(self, metric=metric) for metric in others if task_known}
        return readouts
