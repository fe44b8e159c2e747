"""Continual backpropagation (Dohare et al., 2024): the least useful units keep being replaced, a few at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.config.setting import SHARE, setting
from cl_jax.methods.plasticity.unit_reset import UnitReset, Usage


class Record(NamedTuple):
    utility: jax.Array
    age: jax.Array  # It counts a unit's steps since its last reset.
    owed: jax.Array  # This fraction of a unit is due, and waits until it is whole.


class CBP(UnitReset):
    """Continual backpropagation resets the least useful units.

    A unit's utility is a running mean of its absolute activation times its mean absolute outgoing weight. Each step
    resets a share `rate` of the units older than `maturity`, those of least utility first (Dohare et al., 2024).

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.CBP(rate=1e-5)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.adam(0.001), outputs=10)
    """

    rate: float = setting(1e-4, "share of the mature units that a step resets", SHARE)
    decay: float = setting(0.99, "decay of the running mean of the utility", SHARE)
    maturity: int = setting(100, "steps for which a new unit is spared", "[0, 1e9]")

    name = "cbp"

    def blank(self, units: int) -> Record:
        return Record(jnp.zeros(units), jnp.zeros(units, jnp.int32), jnp.zeros(()))

    def choose(self, record: Record, usage: Usage) -> tuple[Record, jax.Array]:
        age = record.age + usage.is_open
        # A young unit's mean rests on few steps, so each of them weighs more, as in Adam's bias correction.
        weight = usage.is_open * (1 - self.decay) / (1 - self.decay ** jnp.maximum(age, 1))
        utility = record.utility + weight * (usage.activity * usage.outgoing - record.utility)
        is_mature = usage.is_open & (age > self.maturity)
        owed = record.owed + self.rate * is_mature.sum()

        def add_least_useful(_: jax.Array, chosen: jax.Array) -> jax.Array:
            return chosen.at[jnp.argmin(jnp.where(is_mature & ~chosen, utility, jnp.inf))].set(True)

        # Most steps choose no unit, so this is cheaper than sorting.
        chosen = jax.lax.fori_loop(0, owed.astype(int), add_least_useful, jnp.zeros_like(is_mature))
        return Record(jnp.where(chosen, 0, utility), jnp.where(chosen, 0, age), owed - jnp.floor(owed)), chosen
