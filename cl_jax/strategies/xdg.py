"""Context-dependent gating (Masse et al., 2018): each task silences a fixed random share of the units."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.strategy import Growing
from cl_jax.core.values import Batch, Context, Learner, Problem, View
from cl_jax.ops.trees import tree_row, tree_set_row
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import SHARE


class XdG(Growing):
    share: float = setting(0.8, "share of each layer that a task silences", SHARE)

    name = "xdg"
    summary = "a random gate per task"
    affix = "suffix"
    needs_sites = True

    @property
    def needs_task(self) -> bool:
        return True

    def init(self, me: Learner, ctx: Context) -> Learner:
        return me.replace(state=[jnp.ones((ctx.problem.tasks, shape[-1])) for shape in ctx.problem.sites])

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(before=[Apply(self.draw_gates)])

    def draw_gates(self, me: Learner, ctx: Context) -> Learner:
        sites = zip(jax.random.split(ctx.key, len(me.state)), ctx.problem.sites, strict=True)
        gates = [ops.xdg_gate(key, shape[-1], self.share) for key, shape in sites]
        return me.replace(state=tree_set_row(me.state, ctx.task, gates))

    def view(self, view: View, me: Learner, batch: Batch, ctx: Context) -> View:
        return replace(view, gates=(*view.gates, tree_row(me.state, batch.task)))
