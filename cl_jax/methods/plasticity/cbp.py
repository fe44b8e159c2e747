"""Continual backpropagation (Dohare et al., 2024): the least useful units keep being replaced, a few at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.config.setting import SHARE, setting
from cl_jax.core.extensions import AdamRestarter
from cl_jax.core.values import Context, Learner
from cl_jax.methods.plasticity.unit_reset import UnitReset, UnitResetState, Usage
from cl_jax.ops.plasticity import NEVER, Units, weight_ages
from cl_jax.ops.trees import Params


class UtilityRecord(NamedTuple):
    """What CBP remembers of one layer's units.

    Attributes:
        utility: the running mean of each unit's utility.
        age: the steps in which a unit was open, since its last reset.
        owed: the fraction of a unit that is due for a reset, and waits until it is whole.
        mean: the running mean of each unit's activation.
        since_reset: all steps since a unit's last reset. It starts at `NEVER`.
    """

    utility: jax.Array
    age: jax.Array
    owed: jax.Array
    mean: jax.Array | None = None
    since_reset: jax.Array | None = None


class CBP(UnitReset, AdamRestarter):
    """Continual backpropagation resets the least useful units.

    A unit's utility is a running mean of its absolute activation times its mean absolute outgoing weight. Each step
    resets a share `rate` of the units older than `maturity`, those of least utility first (Dohare et al., 2024). The
    next layer's bias takes over a unit's mean contribution, and Adam counts the steps of its new weights from 0.
    """

    rate: float = setting(1e-3, "share of the mature units that a step resets", SHARE)
    decay: float = setting(0.99, "decay of the running mean of the utility", SHARE)
    maturity: int = setting(100, "steps for which a new unit is spared", "[0, 1e9]")
    keep_mean: bool = setting(True, "add a reset unit's mean contribution to the next layer's bias")
    restart_adam: bool = setting(True, "start Adam's bias correction again for the weights that are reset")

    name = "cbp"
    keeps_tasks = False

    def blank(self, units: int) -> UtilityRecord:
        return UtilityRecord(
            utility=jnp.zeros(units),
            age=jnp.zeros(units, jnp.int32),
            owed=jnp.zeros(()),
            mean=jnp.zeros(units) if self.keep_mean else None,
            since_reset=jnp.full(units, NEVER, jnp.int32) if self.restart_adam else None,
        )

    def choose(self, record: UtilityRecord, usage: Usage) -> tuple[UtilityRecord, jax.Array]:
        age = record.age + usage.is_open
        # A young unit's mean rests on few steps, so each of them weighs more, as in Adam's bias correction.
        weight = usage.is_open * (1 - self.decay) / (1 - self.decay ** jnp.maximum(age, 1))
        utility = record.utility + weight * (usage.activity * usage.outgoing - record.utility)
        is_mature = usage.is_open & (age > self.maturity)
        owed = record.owed + self.rate * is_mature.sum()

        def add_least_useful(_: jax.Array, chosen: jax.Array) -> jax.Array:
            least_useful = jnp.argmin(jnp.where(is_mature & ~chosen, utility, jnp.inf))
            return chosen.at[least_useful].set(True)

        # Most steps choose no unit, so this is cheaper than sorting.
        chosen = jax.lax.fori_loop(0, owed.astype(int), add_least_useful, jnp.zeros_like(is_mature))
        record = record._replace(
            utility=jnp.where(chosen, 0, utility), age=jnp.where(chosen, 0, age), owed=owed - jnp.floor(owed)
        )
        if record.mean is not None:
            # A reset leaves the mean for `kept_outputs`. The new unit's first step has a weight of 1, and replaces it.
            record = record._replace(mean=record.mean + weight * (usage.mean - record.mean))
        if record.since_reset is not None:
            since_reset = jnp.minimum(record.since_reset + 1, NEVER)
            record = record._replace(since_reset=jnp.where(chosen, 0, since_reset))
        return record, chosen

    def kept_outputs(self, record: UtilityRecord) -> jax.Array | None:
        return record.mean

    def ages(self, params: Params, state: UnitResetState, layers: Sequence[Units]) -> list[Params]:
        if not self.restart_adam:
            return []
        return weight_ages(params, layers, [record.since_reset for record in state.layers])

    def steps_since_reset(self, learner: Learner, ctx: Context) -> list[Learner]:
        layers = list(self._units(learner, ctx).values())
        ages = self.ages((learner.shared, learner.heads), learner.state, layers)
        return [Learner(shared=shared, heads=heads) for shared, heads in ages]
