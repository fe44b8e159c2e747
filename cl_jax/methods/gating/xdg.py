"""Context-dependent gating (Masse et al., 2018): each task silences a fixed random share of the units."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.config.setting import SHARE, setting
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem, View
from cl_jax.ops.trees import tree_row, tree_set_row


class XdG(Strategy):
    """Context-dependent gating silences random units per task.

    Each task draws a fixed gate for each layer with `ops.xdg_gate`, and multiplies the activations by it (Masse et al.,
    2018; Dinu, 2019, eq. 3.10).
    """

    share: float = setting(0.8, "share of each layer that a task silences", SHARE)

    name = "xdg"
    cannot_protect = "it would silence most of their units"
    needs_sites = True

    @property
    def needs_task(self) -> bool:
        return True

    def init(self, learner: Learner, ctx: Context) -> Learner:
        gates = [jnp.ones((ctx.problem.tasks, shape[-1])) for shape in ctx.problem.sites]
        return learner.replace(state=gates)

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(before=[Apply(self.draw_gates)])

    def draw_gates(self, learner: Learner, ctx: Context) -> Learner:
        keys = jax.random.split(ctx.key, len(ctx.problem.sites))
        gates = [ops.xdg_gate(key, shape[-1], self.share) for key, shape in zip(keys, ctx.problem.sites, strict=True)]
        return learner.replace(state=tree_set_row(learner.state, ctx.task, gates))

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        gates = tree_row(learner.state, batch.task)
        return replace(view, gates=(*view.gates, gates))
