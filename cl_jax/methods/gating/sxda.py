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
from cl_jax.ops.gating import opened_count
from cl_jax.ops.trees import Params, tree_repeat, tree_row, tree_set_row


class Contexts(NamedTuple):
    """It holds what each context opens. The optimiser trains a copy of the current context's `affine`, in `own`."""

    units: list[jax.Array]  # Each site has the indices of its open units, `[contexts, open]`.
    affine: list[jax.Array]  # Each site has their gains and biases, `[contexts, 2, open]`.
    # An MLP subtracts the first batch's mean input, which would dominate the first layer's gradient.
    centre: jax.Array | None


class SXdA(GaussianTaskFinder, SparseGate):
    """Sparse XdA opens few units per task, and finds the task.

    Each context opens a fixed share of the least used units in each layer, and gates them by `ops.sparse_xda`.
    Gaussians over fixed features tell which context an example belongs to, and when a stream has changed. It follows
    the future work of Dinu (2019, section 7.2).

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.SXdA(shares=(0.25,))
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10, scenario="class")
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
    needs_sites = True
    acts_per_weight = True
    claims = (Role.ACTIVATION, Role.UNIT_INTERACTION)

    def check_problem(self, problem: Problem) -> None:
        if not self.shares:
            raise InputError("sxda.shares needs at least one entry")

    def blank_contexts(self, capacity: int, problem: Problem) -> Contexts:
        shares = [*self.shares, *self.shares[-1:] * len(problem.sites)]
        counts = [opened_count(site[-1], share) for site, share in zip(problem.sites, shares, strict=False)]
        affine = [jnp.stack([jnp.ones(count), jnp.zeros(count)]) for count in counts]
        centres = self.normalise and not problem.own_model and len(problem.sites[0]) == 1
        centre = jnp.zeros(problem.input_shape) if centres else None
        return tree_repeat(Contexts([*map(jnp.arange, counts)], affine, centre), capacity)

    def open(self, learner: Learner, batch: Batch, ctx: Context) -> Contexts:
        """Choose the units layer after layer, because a unit's response depends on which are open below it."""
        contexts, current = learner.state.contexts, learner.state.current

        def choose(site: int, z: jax.Array) -> tuple[jax.Array, jax.Array]:
            older = contexts.units[site]
            uses = jnp.zeros(z.shape[-1]).at[older].add((jnp.arange(len(older)) < current)[:, None])
            spread = batch.mean(jnp.square(z - batch.mean(z))).reshape(-1, z.shape[-1]).mean(axis=0)
            appeal = self.sharing * jax.nn.standardize(jnp.sqrt(spread), epsilon=1e-12)
            key = jax.random.fold_in(ctx.key, site)
            units = ops.least_used(key, uses * (self.choice == "least_used"), older.shape[1], appeal)
            return self._gate(z, units, contexts.affine[site][current]), units

        units = ctx.forward(batch.replace(task=current), mode="measure", activate=choose).notes
        centre = None if contexts.centre is None else contexts.centre.at[current].set(batch.mean(batch.inputs))
        return contexts._replace(units=tree_set_row(contexts.units, current, units), centre=centre)

    def enter(self, learner: Learner) -> Learner:
        return learner.replace(own=tree_row(learner.state.contexts.affine, learner.state.current))

    def open_units(self, learner: Learner, ctx: Context) -> list[jax.Array] | None:
        """Return the current context's units, or None in a stream, which may change its context at any step."""
        return None if ctx.problem.stream else tree_row(learner.state.contexts.units, learner.state.current)

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        units, affine, centre = tree_row(learner.state.contexts, batch.task)
        learns = jnp.asarray(batch.task == learner.state.current)[..., None, None]

        def activate(site: int, z: jax.Array) -> tuple[jax.Array, None]:
            return self._gate(z, units[site], jnp.where(learns, learner.own[site], affine[site])), None

        def among_own_classes(notes: list[Any]) -> tuple[Any, jax.Array]:
            return None, batch.task

        inputs = None if centre is None else batch.inputs - centre
        view = replace(view, activate=activate, inputs=inputs, open_units=units)
        return view if ctx.problem.stream else replace(view, route=among_own_classes)

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        state = learner.state
        contexts = state.contexts._replace(affine=tree_set_row(state.contexts.affine, state.current, learner.own))
        return super().observe(learner.with_state(contexts=contexts), step, ctx)

    def extra_parameters(self, learner: Learner, problem: Problem) -> int:
        return int(learner.state.opened) * sum(affine.size for affine in learner.own)

    def _gate(self, z: jax.Array, units: jax.Array, affine: jax.Array) -> jax.Array:
        values = jnp.concatenate([jnp.ones_like(affine[..., :1, :]), affine], axis=-2)
        if z.shape[-1] > units.shape[-1]:  # Otherwise the closed units were never computed.
            values = _spread(values, units, z.shape[-1])
        is_open, gain, bias = jnp.moveaxis(values, -2, 0)
        if self.normalise:
            return ops.sparse_xda(z, is_open, gain, bias, per_step=self.per_step)
        return jax.nn.relu(z) * is_open.reshape(-1, *[1] * (z.ndim - 2), z.shape[-1])


def _spread(values: Params, units: jax.Array, width: int) -> jax.Array:
    """Scatter `[..., rows, open]` into `[..., rows, width]`, with zeros at the closed units."""
    if units.ndim > 1:
        return jax.vmap(_spread, (0, 0, None))(values, units, width)
    return jnp.zeros((len(values), width)).at[:, units].set(values, unique_indices=True)
