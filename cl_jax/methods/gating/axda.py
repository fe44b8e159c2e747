"""Self-predicting XdA (Dinu, 2019, section 5.5): it trains like XdA, and at test time picks its own context."""

import dataclasses
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, get_args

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
    """What one site saw while predicting."""

    normalised: jax.Array
    scores: jax.Array  # [examples, contexts]. A sequence has those of its last step.


class AXdA(XdA, TaskFinder):
    """Self-predicting XdA infers the task when it predicts.

    It trains like `XdA`. At test time, each layer takes the thresholds of the task whose mean mu is nearest to its
    activations, as `ops.context_scores` measures it (Dinu, 2019, eq. 5.11, 5.12). A step of a sequence is judged by the
    steps up to it.
    """

    compare: bool = setting(False, "also evaluate the other two metrics, and with the task given", key="axda.compare")
    metric: Metric = "abs"
    per_example: bool = False  # If false, and the task is known, a batch gets one context and the true task's head.

    needs_heads = True
    takes_positions = False
    cannot_protect = "it finds tasks by gated activations, which those lack"
    variants: ClassVar = {
        "axda": Variant("XdA infers the task by absolute difference", {"metric": "abs"}, ("cos_axda", "xda")),
        "cos_axda": Variant(
            "XdA infers the task by cosine similarity", {"metric": "cos"}, ("cos_axda", "xda"), "Cos-AXdA"
        ),
        "mse_axda": Variant("XdA infers the task by squared error", {"metric": "mse"}, ("cos_axda", "xda"), "MSE-AXdA"),
    }

    @property
    def needs_task(self) -> bool:
        return False

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        if ctx.mode != "predict":
            return super().view(view, learner, batch, ctx)
        per_example = self.per_example or ctx.problem.scenario != "task"
        is_learned = jnp.arange(ctx.problem.tasks) <= ctx.task

        def activate(site: int, z: jax.Array) -> tuple[jax.Array, Note]:
            h = self.normalise(z)
            compared = h if per_example else batch.mean(h)[None]
            nearness = self._nearness(compared, learner.state.mu[site])
            scores = jnp.where(is_learned, nearness, -jnp.inf)
            scores = jnp.broadcast_to(scores, (h.shape[0], *scores.shape[1:]))
            phi = learner.state.phi[site][scores.argmax(-1)]
            if has_steps(h.ndim, self.per_step):
                return self.gate(h, phi[:, :, 0]), Note(h, scores[:, -1])
            return self.gate(h, phi), Note(h, scores)

        def route(notes: list[Note]) -> tuple[jax.Array, jax.Array]:
            scores = jnp.stack([note.scores for note in notes])
            layer_tasks = scores.argmax(-1)
            task = scores.sum(0).argmax(-1) if per_example else batch.task
            return layer_tasks, task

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
        normalised = [note.normalised for note in outputs.notes]
        return super().describe(learner, batch, outputs.replace(notes=normalised), ctx)

    def for_serving(self, task_given: bool) -> Strategy:
        if task_given:
            return XdA(**{field.name: getattr(self, field.name) for field in dataclasses.fields(XdA)})
        return replace(self, per_example=True)

    def readouts(self, problem: Problem) -> dict[str, Strategy]:
        is_task_known = problem.scenario == "task"
        readouts: dict[str, Strategy] = {}
        if is_task_known:
            readouts["per_example"] = replace(self, per_example=True)
        if not self.compare:
            return readouts
        if is_task_known:
            readouts["task_given"] = self.for_serving(task_given=True)
        other_metrics = [metric for metric in get_args(Metric) if metric != self.metric]
        for metric in other_metrics:
            readouts[f"{metric}_per_example"] = replace(self, metric=metric, per_example=True)
        if is_task_known:
            for metric in other_metrics:
                readouts[metric] = replace(self, metric=metric)
        return readouts
