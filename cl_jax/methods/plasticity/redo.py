"""Recycling dormant neurons, ReDo (Sokar et al., 2023): units that have fallen silent start again."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax.config.setting import COUNT, SHARE, setting
from cl_jax.methods.plasticity.unit_reset import UnitReset, Usage


class Record(NamedTuple):
    """These are sums over the steps since the last check."""

    activity: jax.Array
    open_steps: jax.Array
    steps: jax.Array


class ReDo(UnitReset):
    """ReDo resets dormant units at intervals.

    A unit is dormant if its mean absolute activation, divided by its layer's mean, is at most `threshold` (Sokar et
    al., 2023). The mean is over all steps since the last check, so that one small batch cannot condemn a unit.

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.ReDo(threshold=0.025)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.adam(0.001), outputs=10)
    """

    threshold: float = setting(0.8, "a unit is dormant up to this share of its layer's mean activation", SHARE)
    interval: int = setting(1000, "steps from one check to the next", COUNT)

    name = "redo"

    def blank(self, units: int) -> Record:
        return Record(jnp.zeros(units), jnp.zeros(units, jnp.int32), jnp.int32(0))

    def choose(self, record: Record, usage: Usage) -> tuple[Record, jax.Array]:
        record = optax.tree.add(record, Record(usage.activity, usage.is_open, jnp.int32(1)))
        activity, was_open = record.activity / jnp.maximum(record.open_steps, 1), record.open_steps > 0
        is_dormant = activity <= self.threshold * jnp.mean(activity, where=was_open)
        is_due = record.steps >= self.interval
        return optax.tree.where(is_due, self.blank(len(activity)), record), is_due & is_dormant & usage.is_open
