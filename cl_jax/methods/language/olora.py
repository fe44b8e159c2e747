"""O-LoRA (Wang et al., 2023): an adapter for each task, kept orthogonal to the earlier ones. All of them are added."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.strategy import Role
from cl_jax.core.values import Batch, Context, Learner, Problem, View
from cl_jax.methods.language.base import AdapterMethod
from cl_jax.ops.trees import Params, tree_repeat, tree_set_row


class OLoRA(AdapterMethod):
    """Earlier tasks' adapters stay frozen, and a new one is added that reads other directions of the inputs.

    The penalty is `strength * sum |down_earlier' down|`, with absolute values as in the authors' code. The state holds
    a row for each earlier task's adapters.
    """

    strength: float = setting(0.5, "weight of the penalty", AT_LEAST_ZERO)

    name = "olora"
    claims = (Role.OLD_WEIGHTS,)

    def init(self, learner: Learner, ctx: Context) -> Learner:
        blank = optax.tree.zeros_like(learner.shared["body"])
        return learner.replace(state=tree_repeat(blank, ctx.problem.tasks - 1))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(before=[Apply(self.add_adapter)] if task else [])

    def add_adapter(self, learner: Learner, ctx: Context) -> Learner:
        earlier = tree_set_row(learner.state, ctx.task - 1, learner.shared["body"])
        return learner.replace(shared=ctx.initial(ctx.task).shared, state=earlier)

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        return dataclasses.replace(view, shared={"body": _added(learner.state, view.shared["body"])})

    def penalty(self, learner: Learner, ctx: Context) -> jax.Array:
        adapters = learner.shared["body"]
        overlaps = [jnp.abs(learner.state[name]["down"].mT @ adapters[name]["down"]) for name in adapters]
        return self.strength * optax.tree.sum(overlaps)

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(shared={"body": _added(learner.state, learner.shared["body"])})


def _added(earlier: Params, adapters: Params) -> Params:
    """Return the sum of all tasks' adapters, which has their factors side by side."""
    added = {}
    for name, adapter in adapters.items():
        down = jnp.concatenate([*earlier[name]["down"], adapter["down"]], axis=2)
        up = jnp.concatenate([*earlier[name]["up"], adapter["up"]], axis=1)
        added[name] = adapter | {"down": down, "up": up}
    return added
