"""Sparse XdA, after the future work of Dinu (2019, section 7.2): each context opens few units, and is found unaided."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.extensions import SparseGate
from cl_jax.core.strategy import Role, Step
from cl_jax.core.values import Batch, Context, Learner, Problem, View
from cl_jax.errors import InputError
from cl_jax.methods.gating.task_finder import GaussianTaskFinder
from cl_jax.ops.gating import along_units, opened_count
from cl_jax.ops.trees import Params, per_layer, tree_repeat, tree_row, tree_set_row


class Contexts(NamedTuple):
    """What each context opens. The optimiser trains a copy of the current context's `affine`, in `own`.

    Attributes:
        units: for each site, the indices of the open units, `[contexts, open]`.
        affine: for each site, their gains and biases, `[contexts, 2, open]`.
        centre: the first batch's mean input. An MLP subtracts it, because it would dominate the first layer's gradient.
    """

    units: list[jax.Array]
    affine: list[jax.Array]
    centre: jax.Array | None


class SXdA(GaussianTaskFinder, SparseGate):
    """Sparse XdA opens few units per task, and finds the task.

    Each context opens a fixed share of the least used units in each layer, and gates them by `ops.sparse_xda`.
    Gaussians over fixed features tell which context an example belongs to, and when a stream has changed. It follows
    the future work of Dinu (2019, section 7.2).
    """

    shares: tuple[float, ...] = setting(
        (0.1, 0.2),
        "share of each layer that a context opens; the last repeats",
        "(0, 1]",
        by_model={"alexnet": (1.0, 1.0, 0.5, 0.25)} | dict.fromkeys(("resnet18", "resnet18_reduced"), (0.5,)),
    )
    choice: str = setting("least_used", "how the units to open are chosen", ("least_used", "random"))
    sharing: float = setting(0.0, "preference for responsive units, in uses per standard deviation", AT_LEAST_ZERO)
    normalise: bool = setting(True, "centre an MLP's input, and normalise the open units with a gain and a bias")

    name = "sxda"
    cannot_protect = "it would close most of their units"
    title = "Sparse XdA"
    needs_sites = True
    acts_per_weight = True
    claims = (Role.ACTIVATION, Role.UNIT_INTERACTION)

    def check_problem(self, problem: Problem) -> None:
        if not self.shares:
            raise InputError("sxda.shares needs at least one entry")

    def blank_contexts(self, capacity: int, problem: Problem) -> Contexts:
        shares = per_layer(self.shares, len(problem.sites))
        counts = [opened_count(shape[-1], share) for shape, share in zip(problem.sites, shares, strict=True)]
        units = [jnp.arange(count) for count in counts]
        affine = [jnp.stack([jnp.ones(count), jnp.zeros(count)]) for count in counts]
        is_mlp = not problem.own_model and len(problem.sites[0]) == 1
        centre = jnp.zeros(problem.input_shape) if self.normalise and is_mlp else None
        return tree_repeat(Contexts(units, affine, centre), capacity)

    def open(self, learner: Learner, batch: Batch, ctx: Context) -> Contexts:
        """Choose the units layer after layer, because a unit's response depends on which are open below it."""
        contexts = learner.state.contexts
        current = learner.state.current

        def choose_units(site: int, z: jax.Array) -> tuple[jax.Array, jax.Array]:
            width = z.shape[-1]
            capacity, count = contexts.units[site].shape
            uses = jnp.zeros(width)
            if self.choice == "least_used":
                is_earlier = jnp.arange(capacity) < current
                uses = uses.at[contexts.units[site]].add(is_earlier[:, None])
            variance = batch.mean(jnp.square(z - batch.mean(z))).reshape(-1, width).mean(axis=0)
            appeal = self.sharing * jax.nn.standardize(jnp.sqrt(variance), epsilon=1e-12)
            units = ops.least_used(jax.random.fold_in(ctx.key, site), uses, count, appeal)
            return self._gate(z, units, contexts.affine[site][current]), units

        units = ctx.forward(batch.replace(task=current), mode="measure", activate=choose_units).notes
        centre = contexts.centre
        if centre is not None:
            centre = centre.at[current].set(batch.mean(batch.inputs))
        return contexts._replace(units=tree_set_row(contexts.units, current, units), centre=centre)

    def enter(self, learner: Learner) -> Learner:
        return learner.replace(own=tree_row(learner.state.contexts.affine, learner.state.current))

    def open_units(self, learner: Learner, ctx: Context) -> list[jax.Array] | None:
        """Return the current context's units, or None in a stream, which may change its context at any step."""
        return None if ctx.problem.stream else tree_row(learner.state.contexts.units, learner.state.current)

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        context = tree_row(learner.state.contexts, batch.task)
        is_current = jnp.asarray(batch.task == learner.state.current)[..., None, None]

        def activate(site: int, z: jax.Array) -> tuple[jax.Array, None]:
            affine = jnp.where(is_current, learner.own[site], context.affine[site])
            return self._gate(z, context.units[site], affine), None

        def route_to_task(notes: list[Any]) -> tuple[Any, jax.Array]:
            """Let a context predict only among its own task's classes."""
            return None, batch.task

        inputs = None if context.centre is None else batch.inputs - context.centre
        view = replace(view, activate=activate, inputs=inputs, open_units=context.units)
        return view if ctx.problem.stream else replace(view, route=route_to_task)

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        """Store the gains and biases that the step has trained."""
        contexts = learner.state.contexts
        affine = tree_set_row(contexts.affine, learner.state.current, learner.own)
        return super().observe(learner.with_state(contexts=contexts._replace(affine=affine)), step, ctx)

    def extra_parameters(self, learner: Learner, problem: Problem) -> int:
        return int(learner.state.opened) * sum(affine.size for affine in learner.own)

    def _gate(self, z: jax.Array, units: jax.Array, affine: jax.Array) -> jax.Array:
        """Return the activations of the open `units`, whose gains and biases are in `affine`, and 0 at the others."""
        values = jnp.concatenate([jnp.ones_like(affine[..., :1, :]), affine], axis=-2)
        if z.shape[-1] > units.shape[-1]:  # Otherwise the closed units were never computed.
            values = _scatter(values, units, z.shape[-1])
        is_open, gain, bias = jnp.moveaxis(values, -2, 0)
        if self.normalise:
            return ops.sparse_xda(z, is_open, gain, bias, per_step=self.per_step)
        return jax.nn.relu(z) * along_units(is_open, z)


def _scatter(values: Params, units: jax.Array, width: int) -> jax.Array:
    """Scatter `[..., rows, open]` into `[..., rows, width]`, with zeros at the closed units."""
    if units.ndim > 1:
        return jax.vmap(_scatter, (0, 0, None))(values, units, width)
    return jnp.zeros((len(values), width)).at[:, units].set(values, unique_indices=True)
