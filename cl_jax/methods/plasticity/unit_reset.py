"""The base of the methods that reset hidden units. Each of them only chooses the units."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.core.strategy import Rewrite, Step, Strategy
from cl_jax.core.values import Context, Learner
from cl_jax.errors import InputError
from cl_jax.models.wiring import hidden_units
from cl_jax.ops.plasticity import Units, mean_magnitudes, outgoing_magnitudes, reset_units, spread_of
from cl_jax.ops.trees import Params


class UnitResetState(NamedTuple):
    spread: Params  # Each array of weights began with this mean and deviation.
    layers: list[Any]  # The method keeps one record for each layer.


class Usage(NamedTuple):
    """What one step showed of a layer. Each array has a value for each unit.

    Attributes:
        activity: the mean absolute activation.
        outgoing: the mean absolute outgoing weight.
        is_open: whether any gate let the unit through. A closed one is silent, but may be all that another task has.
        mean: the mean activation, with its sign.
    """

    activity: jax.Array
    outgoing: jax.Array
    is_open: jax.Array
    mean: jax.Array


class UnitReset(Strategy, abstract=True):
    """A base for methods that reset hidden units. A subclass gives `blank` and `choose`.

    A reset draws a unit's incoming weights anew, zeroes its outgoing ones, and clears the optimiser's moments.
    """

    takes_streams = True

    def blank(self, units: int) -> Any:
        """Return a layer's record before the first step."""
        raise NotImplementedError

    def choose(self, record: Any, usage: Usage) -> tuple[Any, jax.Array]:
        """Return the layer's record after a step, and which of its units to reset now."""
        raise NotImplementedError

    def kept_outputs(self, record: Any) -> jax.Array | None:
        """Return the activations that the next layer's bias goes on supplying for the units that are reset, if any."""
        return None

    def ages(self, params: Params, state: UnitResetState, layers: Sequence[Units]) -> list[Params]:
        """Return what `update_by_age` needs, if Adam is to count the steps of new weights from 0."""
        return []

    def start(self, params: Params, layers: Sequence[Units]) -> UnitResetState:
        """Return the state before the first step."""
        return UnitResetState(spread_of(params), [self.blank(units.count) for units in layers])

    def reset(
        self, key: jax.Array, params: Params, state: UnitResetState, layers: Sequence[Units], usages: Sequence[Usage]
    ) -> tuple[Params, Params, UnitResetState]:
        """Reset the units that `choose` picks. Return the parameters, the masks of those reset, and the state."""
        records = []
        chosen = []
        for record, usage in zip(state.layers, usages, strict=True):
            new_record, is_chosen = self.choose(record, usage)
            records.append(new_record)
            chosen.append(is_chosen)
        kept_outputs = [self.kept_outputs(record) for record in records]
        params, masks = reset_units(key, params, state.spread, layers, chosen, kept_outputs)
        return params, masks, state._replace(layers=records)

    def init(self, learner: Learner, ctx: Context) -> Learner:
        layers = list(self._units(learner, ctx).values())
        return learner.replace(state=self.start((learner.shared, learner.heads), layers))

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Rewrite:
        params = (learner.shared, learner.heads)
        sites = self._units(learner, ctx)

        def usage(site: int, units: Units) -> Usage:
            activations = step.outputs.activations[site]
            return Usage(
                activity=mean_magnitudes(step.batch.mean(jnp.abs(activations))),
                outgoing=outgoing_magnitudes(params, units),
                is_open=step.view.is_open(site, units.count, step.batch),
                mean=step.batch.mean(activations).reshape(-1, units.count).mean(axis=0),
            )

        usages = [usage(site, units) for site, units in sites.items()]
        (shared, heads), masks, state = self.reset(ctx.key, params, learner.state, list(sites.values()), usages)
        return Rewrite(learner.replace(shared=shared, heads=heads, state=state), reset=Learner(*masks))

    def _units(self, learner: Learner, ctx: Context) -> dict[int, Units]:
        """Return the weights of the units that can be reset, by their activation site."""
        head_kernel = None
        if ctx.problem.outputs:
            # The leaves are sorted by their keys, so the body's come first, and then a head's bias and its kernel.
            head_kernel = len(jax.tree.leaves((learner.shared, learner.heads))) - 1
        inputs = ctx.problem.blank_batch().inputs
        found = hidden_units(ctx.model, learner.shared["body"], learner.stats, inputs, head_kernel)
        # A site may split or join the layer's outputs, which are then not its units.
        usable = {site: units for site, units in found.items() if ctx.problem.sites[site][-1] == units.count}
        if usable:
            return usable
        raise InputError(
            f"{self.name} found no unit to reset: the model must call cl_jax.activation between two dense or "
            "convolutional layers, outside any residual sum. Or use l2_init or shrink_perturb"
        )
